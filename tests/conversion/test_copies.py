"""What copy, convert and average carry along, who may read it, and how often it is made."""

import os
import signal
import stat
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.files import names
from support.ranks import on_ranks
from support.runs import fill, state, steps

import shardckpt
from shardckpt.ranks import turns


@pytest.fixture(autouse=True)
def in_a_folder_with_the_usual_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def pins(run):
    return {each.step: each.pins for each in shardckpt.checkpoints(run)}


def test_P1_a_copy_has_the_pins_and_the_files_of_its_source():
    (first,) = fill("a", 1, pin="best")
    (first / "notes").mkdir()
    (first / "notes/why.txt").write_text("the first")
    Path("a/train.log").touch()
    assert (shardckpt.copy("a", "backup").path / "notes/why.txt").read_text() == "the first"
    fill("a", 2, pin="best")
    shardckpt.copy("a", "backup")
    assert pins("backup") == {1: (), 2: ("best",)} and names("backup") == ["step-00000001", "step-00000002"]
    shardckpt.pin("a", step=1)
    assert shardckpt.copy("a", "backup", step=1).bytes_written == 0 and pins("backup") == pins("a")


def readers(path):
    """The rights to read of the group and of others, to any file there."""
    if Path(path).is_file():
        return os.stat(path).st_mode & 0o044
    found = 0
    for file in Path(path).rglob("*"):
        found |= readers(file) if file.is_file() and file.stat().st_size else 0
    return found


def every_kind_of_copy(source):
    shardckpt.copy(source, "copied")
    for name, to in {"out.pt": None, "out.safetensors": None, "converted": "run", "dcp": "dcp"}.items():
        shardckpt.convert(source, name, to=to)
    shardckpt.convert("out.pt", "from-a-file/")
    shardckpt.average([source, "public"], "mean.pt")
    made = ("copied", "out.pt", "out.safetensors", "converted", "dcp", "from-a-file", "mean.pt")
    return set(map(readers, made))


@pytest.mark.parametrize(
    "pattern, mode, expected",
    [("a", 0o755, 0o044), ("a", 0o700, 0), ("a/*", 0o750, 0o040), ("a/*/*.safetensors", 0o600, 0)],
)
def test_no_copy_has_more_readers_than_its_source(pattern, mode, expected):
    fill("a", 1), fill("public", 2)
    for path in Path().glob(pattern):
        path.chmod(mode)
    assert every_kind_of_copy("a") == {expected}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_group_s_right_is_not_ours():
    fill("a", 1), fill("public", 2)
    os.chown("a", -1, 12345)
    os.chmod("a", 0o750)
    assert every_kind_of_copy("a") == {0}


def test_nor_while_it_is_written():
    fill("a", 1)
    os.chmod("a", 0o700)
    modes = set()

    def look(*_):
        folders = [*Path().glob("copied/*"), *Path().glob(".*.tmp")]
        modes.update(stat.S_IMODE(folder.stat().st_mode) for folder in folders)

    shardckpt.copy("a", "copied", progress=look), shardckpt.convert("a", "out.pt", progress=look)
    assert modes == {0o700}


def test_nor_than_the_file_that_it_replaces():
    fill("a", 1)
    Path("out.pt").touch(0o600)
    shardckpt.convert("a", "out.pt", force=True)
    assert readers("out.pt") == 0


def on_every_rank(folder):
    os.chdir(folder)
    results = []

    def slow(*_):
        time.sleep(0.1)

    for step in (1, 2):
        fill("a", step)
        results.append(shardckpt.copy("a", "backup", progress=slow))
    time.sleep(dist.get_rank() * 0.3)  # some come when it is over
    results.append(shardckpt.convert("a", "out.pt"))
    results.append(shardckpt.convert("out.pt", "again/", force=True))
    results.append(shardckpt.average(["a/step-00000001", "a/step-00000002"], "mean.safetensors"))
    with pytest.raises(shardckpt.UsageError, match="exists"):
        shardckpt.convert("a", "out.pt")
    if dist.get_rank() == 1:
        shardckpt.convert("a", "alone.pt")
    dist.barrier()
    return results


def test_called_on_every_rank_each_makes_one_result(tmp_path):
    first, *others = on_ranks(3, on_every_rank, tmp_path)
    assert others == [first, first] and all(result.bytes_written for result in first)
    assert steps("backup") == [1, 2] and len(steps("again")) == 1
    assert torch.equal(torch.load("alone.pt")["w"], state(2)["w"])


def after_a_rank_that_dies(folder):
    os.chdir(folder)
    turns.BEAT_SECONDS, turns.SILENT_SECONDS = 0.05, 1
    fill("a", 1)
    if dist.get_rank():
        shardckpt.copy("a", "backup", progress=lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    while not Path("backup").exists():
        time.sleep(0.01)
    shardckpt.copy("a", "backup")


def test_a_rank_that_dies_in_its_turn_holds_up_no_other_for_good(tmp_path):
    on_ranks(2, after_a_rank_that_dies, tmp_path, dying=[1])
    assert steps("backup") == [1] and shardckpt.verify("backup").ok


def test_a_restore_takes_no_label_from_a_newer_checkpoint():
    fill("a", 1, pin="best")
    shardckpt.copy("a", "backup")
    fill("a", 2, pin="best", keep=1)
    shardckpt.copy("backup", "a")
    fill("a", 3, keep=1)
    assert shardckpt.load(state(), "a", step="best").step == 2


def test_a_repeated_copy_brings_files_and_modes_up_to_date():
    (path,) = fill("a", 1)
    for text in ("draft", "final"):
        (path / "notes.txt").write_text(text)
        copied = shardckpt.copy("a", "backup").path
        os.chmod("a", 0o700)
    assert (copied / "notes.txt").read_text() == "final" and stat.S_IMODE(copied.stat().st_mode) == 0o700
