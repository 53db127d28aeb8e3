"""What 1.1 added to format 1: its frozen checkpoints keep opening, and 1.0.0 reads what today's code writes."""

import decimal
import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.features import ENGINES, SETTINGS, Settings, tensors_by_name, write_all
from support.files import DATA, names
from support.parallel_engines import Parallel
from support.ranks import on_ranks
from support.trees import assert_same, training_state

import shardckpt
from shardckpt.integrations.dcp import Reader

RELEASE_1_0 = "6c8ba85"
FROZEN = DATA / "release-1.1"


@pytest.fixture
def frozen(tmp_path):
    return Path(shutil.copytree(FROZEN / "saved", tmp_path / "runs"))


@pytest.mark.parametrize("name", names(FROZEN / "saved"))
def test_a_frozen_checkpoint_is_whole(frozen, name):
    assert shardckpt.verify(frozen / name).ok
    expected = safetensors.torch.load_file(FROZEN / f"{name}.safetensors")
    assert_same(tensors_by_name(shardckpt.read(frozen / name, rank=0)), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_frozen_checkpoints_keep_their_meaning(frozen, caplog):
    assert shardckpt.checkpoints(frozen / "metrics")[0].metrics == {"loss": 0.5, "tokens": 2**40}
    assert [shardckpt.checkpoints(frozen / name)[0].nan for name in ("nan", "metrics")] == [True, False]
    shardckpt.load(target := {"settings": Settings(SETTINGS.phase)}, frozen / "objects")
    assert_same(vars(target["settings"]), vars(SETTINGS))
    dcp.load(target := {"price": None, "pair": None}, storage_reader=Reader(frozen / "dcp"))
    assert target == {"price": decimal.Decimal("1.5"), "pair": (1, 2)}
    assert [shardckpt.resume(training_state(), frozen / name) for name in ("fsdp1", "drifted")] == [1, 2]
    assert "The first rank's copy is taken" in caplog.text


def resume_and_save_again(root):
    for name, kind in ENGINES.items():
        assert shardckpt.resume(engine := Parallel(kind, 1).engine, root / name) == 2
        shardckpt.save(engine, root / "again" / name)


@pytest.mark.slow
def test_frozen_engines_and_the_trainer_resume(frozen):
    from support.trainers import train

    on_ranks(2, resume_and_save_again, frozen)
    for name in ENGINES:
        assert_same(*(tensors_by_name(shardckpt.read(folder / name)) for folder in (frozen / "again", frozen)), name)
    assert len(train(frozen / "trainer", True)[1]) == 8 and len(shardckpt.checkpoints(frozen / "trainer")) == 4


@pytest.mark.slow
def test_release_1_0_reads_what_is_written_today(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE_1_0, "shardckpt"], cwd=DATA.parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "old", filter="data")
    write_all(root := tmp_path / "runs")
    assert names(root) == names(FROZEN / "saved")
    runs = [str(root / name).replace("runs/trainer", "runs/trainer/checkpoint-2") for name in names(root)]
    command = [sys.executable, DATA.parent / "support/read_with_1_0.py", tmp_path / "found.pt", *runs]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(tmp_path / "old")}, check=True)
    found = torch.load(tmp_path / "found.pt")
    assert Path(found["package"]).is_relative_to(tmp_path / "old")
    for run in runs:
        assert_same(found[run], (["committed"], [], tensors_by_name(shardckpt.read(run, rank=0))), run)
