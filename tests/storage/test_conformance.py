"""One conformance suite for every storage, the test disk included."""

import gc
import os
import uuid

import pytest
import torch
from support.disk import Disk
from support.trees import assert_same, blank, tensors

import shardckpt
from shardckpt.host.buffers import Buffer
from shardckpt.storage.location import locate

pytestmark = pytest.mark.xdist_group("servers")
SERVED = [
    *(pytest.param(kind, marks=[pytest.mark.system, pytest.mark.oldest]) for kind in ("s3", "gcs", "azure")),
    pytest.param("sftp", marks=pytest.mark.system),
]


@pytest.fixture(params=["local", "test disk", "memory", *SERVED])
def folder(request, run, monkeypatch):
    if request.param == "azure":
        monkeypatch.setattr("shardckpt.storage.azure.BLOCK_BYTES", 256 << 10)
    place = {"local": locate(run), "test disk": Disk() / "run", "memory": locate(f"memory:/{run}")}.get(request.param)
    place = place or locate(f"{request.getfixturevalue(request.param + '_server').url}/{uuid.uuid4().hex} +&#é")
    place.make_folders()
    return place


def can_link(folder):
    return not folder.path.startswith("sftp:")


@pytest.mark.parametrize("size", [0, 1, 4096, 300_001])
def test_what_is_written_is_read_back_in_any_range(folder, size):
    data, aligned = os.urandom(size), Buffer(size + 1).view[:size]
    aligned[:] = data
    for name, source in (("plain", data), ("aligned", aligned)):
        file = folder / name
        file.write(source)
        assert file.stat().size == size and not file.stat().is_folder
        assert (file.read(size + 9), file.read(100, size // 2), file.read(9, size)) == (
            data,
            data[size // 2 :][:100],
            b"",
        )


def test_a_file_is_never_written_over(folder):
    (folder / "file").write(b"first")
    for data in (b"second", b"firs", bytes(300_001)):
        with pytest.raises(FileExistsError):
            (folder / "file").write(data)
    assert (folder / "file").read(9) == b"first"


def test_a_listing_has_files_and_folders_and_agrees_with_stat(folder):
    (folder / "inner").make_folder()
    for name in ("empty", "full", "inner/file"):
        (folder / name).write(b"" if name == "empty" else b"abc")
    entries = folder.list()
    assert {name: entry.is_folder for name, entry in entries.items()} == {"empty": False, "full": False, "inner": True}
    assert folder.names() == entries.keys() and not (folder / "inner").is_link
    assert entries["full"] == (folder / "full").stat() and (folder / "inner").stat().is_folder
    with pytest.raises(NotADirectoryError):
        (folder / "full").list()


def test_what_is_absent(folder):
    absent = folder / "absent"
    absent.remove()
    assert absent.stat() is None and absent.list() == {} and not (folder / "link").link_from(absent)
    with pytest.raises(FileNotFoundError):
        absent.read(1)


def test_a_link_outlives_its_source(folder):
    (folder / "source").write(b"abc")
    assert (folder / "link").link_from(folder / "source") == can_link(folder)
    (folder / "source").remove()
    left = {name: (folder / name).read(9) for name in folder.list()}
    assert left == ({"link": b"abc"} if can_link(folder) else {})


def test_only_an_empty_folder_is_removed(folder):
    (folder / "inner").make_folder()
    (folder / "inner/file").write(b"abc")
    (folder / "inner").remove_folder_if_empty()
    assert list(folder.list()) == ["inner"]
    (folder / "inner/file").remove()
    (folder / "inner").remove_folder_if_empty()
    assert folder.list() == {}


def test_the_life_of_a_run(folder, small_shards):
    assert shardckpt.resume(blank(tensors(0)), folder) == 0
    for step in (1, 2, 3):
        result = shardckpt.save(
            {**tensors(0), "step": step}, folder, step=step, keep=2, pin=step == 1, verify=step == 2
        )
    assert (result.bytes_reused > 600_000) == can_link(folder) and shardckpt.verify(folder).ok
    shardckpt.prune(folder, keep=1)
    assert [each.step for each in shardckpt.checkpoints(folder)] == [1, 3]
    assert_same(shardckpt.read(result.path if folder.is_remote else folder), {**tensors(0), "step": 3})


@pytest.mark.parametrize("folder", ["memory", *SERVED], indirect=True)
def test_copies_conversions_and_comparisons(folder, tmp_path, run):
    url = folder.public
    shardckpt.save(tensors(0), run, step=1)
    assert shardckpt.copy(run, f"{url}/a").path == f"{url}/a/step-00000001"
    shardckpt.convert(f"{url}/a", f"{url}/out.pt")
    shardckpt.convert(f"{url}/out.pt", f"{url}/b")
    shardckpt.convert(f"{url}/b", tmp_path / "back.pt")
    assert shardckpt.diff(run, f"{url}/b") == [] and shardckpt.verify(f"{url}/out.pt").ok
    assert_same(torch.load(tmp_path / "back.pt"), tensors(0))


@pytest.mark.parametrize("folder", SERVED, indirect=True)
def test_a_stream_replaces_the_file_only_once_it_is_whole(folder):
    file, data = folder / "file", os.urandom(1 << 20 if folder.is_in_a_bucket else 999)  # 9 MiB take two parts
    file.write(b"old")
    with pytest.raises(KeyboardInterrupt), file.storage.stream(file.path) as append:
        append(data * 9)
        raise KeyboardInterrupt
    del append
    gc.collect()
    assert file.read(9) == b"old"
    with file.storage.stream(file.path) as append:
        for part in (b"new", data * 9, memoryview(data)):
            append(part)
    assert file.read(11 << 20) == b"new" + data * 10 and list(folder.list()) == ["file"]
