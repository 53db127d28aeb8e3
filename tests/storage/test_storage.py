"""One conformance suite for every storage, the test disk included, and then what is particular to S3."""

import errno
import http.server
import os
import threading
import uuid

import pytest
import torch
from support.callbacks import stop_halfway
from support.disk import Disk
from support.rank_states import load_mixed, save_mixed
from support.ranks import on_ranks
from support.s3_server import KEY, SECRET
from support.trees import assert_same, blank, tensors

import shardckpt
from shardckpt.storage import location
from shardckpt.storage.location import locate
from shardckpt.stream.buffers import Buffer

pytestmark = pytest.mark.xdist_group("s3")


@pytest.fixture
def url(s3_server):
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture(params=["local", "test disk", "memory", pytest.param("s3", marks=pytest.mark.system)])
def folder(request, run):
    if request.param == "s3":
        place = locate(request.getfixturevalue("url"))
    else:
        place = {"local": locate(run), "test disk": Disk() / "run", "memory": locate(f"memory:/{run}")}[request.param]
    place.make_folders()
    return place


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
    with pytest.raises(FileExistsError):
        (folder / "file").write(b"second")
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
    assert (folder / "link").link_from(folder / "source")
    (folder / "source").remove()
    assert (folder / "link").read(9) == b"abc" and list(folder.list()) == ["link"]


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
    assert result.bytes_reused > 600_000 and shardckpt.verify(folder).ok
    shardckpt.prune(folder, keep=1)
    assert [each.step for each in shardckpt.checkpoints(folder)] == [1, 3]
    assert_same(shardckpt.read(result.path if folder.is_remote else folder), {**tensors(0), "step": 3})


def test_s3_takes_copies_conversions_and_comparisons(url, tmp_path, run):
    shardckpt.save(tensors(0), run, step=1)
    assert shardckpt.copy(run, f"{url}/a").path == f"{url}/a/step-00000001"
    shardckpt.convert(f"{url}/a", f"{url}/out.pt")
    shardckpt.convert(f"{url}/out.pt", f"{url}/b")
    shardckpt.convert(f"{url}/b", tmp_path / "back.pt")
    assert shardckpt.diff(run, f"{url}/b") == [] and shardckpt.verify(f"{url}/out.pt").ok
    assert_same(torch.load(tmp_path / "back.pt"), tensors(0))


def test_s3_listings_are_paged(url, small_shards, monkeypatch):
    monkeypatch.setattr("shardckpt.storage.s3.PAGE_KEYS", 2)
    for step in range(5):
        shardckpt.save(tensors(step), url, step=step)
    assert [(each.step, each.status) for each in shardckpt.checkpoints(url)] == [
        (step, "committed") for step in range(5)
    ]


def test_s3_damage_is_found_and_passed_over(s3_server, url):
    for step in (1, 2):
        newest = locate(shardckpt.save(tensors(step), url, step=step).path)
    name = next(name for name in newest.list() if name.endswith(".safetensors"))
    key = f"{newest.path}/{name}".removeprefix("s3://bucket/")
    s3_server.client().put_object(Bucket="bucket", Key=key, Body=bytes((newest / name).stat().size))
    assert shardckpt.resume(blank(tensors(0)), url) == 1


def test_an_interrupted_upload_resumes(url, small_shards):
    with pytest.raises(KeyboardInterrupt):
        shardckpt.save(tensors(0, count=20), url, step=1, progress=stop_halfway)
    result = shardckpt.save(tensors(0, count=20), url, step=1)
    assert result.bytes_reused > result.bytes_written and result.path.endswith("step-00000001")
    assert_same(shardckpt.read(url), tensors(0, count=20))


def test_two_ranks_save_to_s3_and_three_load(s3_server, url):
    on_ranks(2, save_mixed, url, environment=s3_server.environment)
    assert [
        position for position, _ in on_ranks(3, load_mixed, url, ["position"], environment=s3_server.environment)
    ] == [None] * 3


def test_a_server_restart_in_mid_save(s3_server, url, small_shards, monkeypatch, caplog):
    monkeypatch.setattr(location, "BACKOFF_SECONDS", (0.5,) * 120)
    restart = threading.Thread(target=s3_server.start)

    def stop_the_server(done, total):
        if done > total / 3 and restart.ident is None:
            s3_server.stop()
            restart.start()

    shardckpt.save(tensors(0, count=30), url, step=1, progress=stop_the_server)
    restart.join()
    assert "trying again" in caplog.text
    assert_same(shardckpt.read(url), tensors(0, count=30))


def test_a_missing_bucket_is_no_first_run(s3_server):
    for call in (shardckpt.save, shardckpt.resume):
        with pytest.raises(shardckpt.StorageError, match="bucket or device does not exist"):
            call({"x": 1}, "s3://no-such-bucket/run")


def failure(url):
    with pytest.raises(shardckpt.StorageError) as raised:
        shardckpt.resume({"x": 1}, url)
    return raised.value.errno, f"{raised.getrepr(chain=True, style='line')} {raised.value}"


@pytest.mark.parametrize("wrong", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_keys_are_explained_and_never_shown(s3_server, url, wrong):
    ((number, message),) = on_ranks(0, failure, url, environment={**s3_server.environment, wrong: "not-the-key"})
    assert number == errno.EACCES and "credentials" in message
    assert not any(secret in message for secret in (KEY, SECRET, "not-the-key"))


def test_credentials_in_a_url_are_refused_and_not_repeated():
    with pytest.raises(shardckpt.UsageError) as raised:
        shardckpt.checkpoints("memory://me:hunter2@bucket/run")
    assert "hunter2" not in str(raised.value)


def resume_nothing(url):
    return shardckpt.resume({"x": 1}, url)


def test_throttling_and_dropped_connections_are_retried(s3_server):
    replies = [(503, "<Error><Code>SlowDown</Code></Error>"), None]

    class Busy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if reply := replies.pop(0) if replies else (200, "<ListBucketResult></ListBucketResult>"):
                self.send_response(reply[0])
                self.end_headers()
                self.wfile.write(reply[1].encode())

        def do_HEAD(self):
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever).start()
        environment = {**s3_server.environment, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}
        try:
            assert on_ranks(0, resume_nothing, "s3://bucket/run", environment=environment) == [0] and not replies
        finally:
            server.shutdown()
