"""Mounts that report their cache's free space as their own."""

import pytest
import torch
from support.files import names
from support.trees import assert_same, tensors
from typer.testing import CliRunner

import shardckpt
from shardckpt.cli.main import app
from shardckpt.storage.interface import Space
from shardckpt.storage.local import LocalStorage


@pytest.fixture(autouse=True)
def looks_full(monkeypatch):
    monkeypatch.setattr(LocalStorage, "space", lambda self, folder: Space(0, "fuse at /blob"))


def test_the_refusal_names_the_option_that_lifts_it(run, caplog):
    with pytest.raises(shardckpt.NoSpaceError, match=r"check_space=False \(--no-check-space\)"):
        shardckpt.save(tensors(1), run, step=1)
    shardckpt.save(tensors(1), run, step=1, check_space=False)
    shardckpt.save_async(tensors(2), run, step=2, keep=2, check_space=False).result()
    assert names(run) == ["step-00000001", "step-00000002"] and not caplog.text
    assert_same(shardckpt.read(run), tensors(2))


@pytest.mark.parametrize("command", ["cp", "convert", "average"])
def test_each_command_that_writes_a_run_has_the_flag(tmp_path, run, command):
    source = str(shardckpt.save({"w": torch.ones(9)}, run, check_space=False).path)
    arguments = [command, *[source] * (1 + (command == "average")), str(tmp_path / "out")]
    assert isinstance(CliRunner().invoke(app, arguments).exception, shardckpt.NoSpaceError)
    assert CliRunner().invoke(app, [*arguments, "--no-check-space"]).exit_code == 0
    assert shardckpt.verify(tmp_path / "out").ok
