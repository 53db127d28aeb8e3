"""What S3, GCS and Azure must all withstand, each against its server."""

import errno
import os
import uuid

import pytest
import torch
from support.callbacks import stop_halfway
from support.proxy import LOSE_THE_REPLY, in_front_of
from support.rank_states import load_mixed, save_mixed
from support.ranks import on_ranks
from support.trees import assert_same, blank, tensors

import shardckpt
from shardckpt.storage.location import locate

pytestmark = [pytest.mark.xdist_group("servers"), pytest.mark.system]
UPLOAD = r"^(PUT|POST /upload)"


@pytest.fixture(scope="module", params=[pytest.param("s3", marks=pytest.mark.oldest), "gcs", "azure"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def proxy(server):
    with in_front_of(server) as proxy:
        yield proxy


@pytest.fixture
def url(server):
    return f"{server.url}/{uuid.uuid4().hex}"


def test_throttling_and_server_errors_are_retried_and_then_explained(proxy, url):
    for status in (408, 429, 500, 503):
        left = proxy.once(UPLOAD, *[(status, {}, b"")] * 2)
        (locate(url) / str(status)).write(b"abc")
        assert not left and (locate(url) / str(status)).read(9) == b"abc"
    proxy.once("", *[(503, {}, b"")] * 99)
    with pytest.raises(shardckpt.StorageError, match=r"the storage failed \(EBUSY: (S3|GCS|Azure) said 503"):
        shardckpt.resume({"x": 1}, url)


def test_refused_credentials_are_explained_at_once(proxy, url, caplog):
    proxy.once("", *[(401, {}, b"")] * 99)
    with pytest.raises(shardckpt.StorageError, match="credentials") as raised:
        shardckpt.save({"x": 1}, url)
    assert raised.value.errno == errno.EACCES and "trying again" not in caplog.text


def test_a_lost_reply_deletes_nothing_and_is_not_taken_for_a_rival(proxy, url):
    left = proxy.once(UPLOAD + ".*manifest", LOSE_THE_REPLY)
    shardckpt.save(tensors(0), url, step=1)
    assert not left and not any(line.startswith("DELETE") and "manifest" in line for line in proxy.lines)
    assert_same(shardckpt.read(url), tensors(0))


def test_a_retry_never_replaces_another_job_s_file(proxy, url):
    file, theirs = locate(url) / "file", os.urandom(99)
    file.write(theirs)
    for mine in (theirs[:-1], theirs + b"!", bytes(99)):
        proxy.once(UPLOAD, (503, {}, b""))
        with pytest.raises(FileExistsError):
            file.write(mine)
    assert file.read(999) == theirs


def test_an_interrupted_upload_resumes_and_unchanged_shards_are_copied_on_the_server(proxy, url, small_shards):
    state = tensors(0, count=20)
    with pytest.raises(KeyboardInterrupt):
        shardckpt.save(state, url, step=1, progress=stop_halfway)
    result = shardckpt.save(state, url, step=1)
    assert result.bytes_reused > result.bytes_written and result.path.endswith("step-00000001")
    proxy.uploaded = 0
    assert shardckpt.save(state, url, step=2, keep=1).bytes_reused > 50 * proxy.uploaded > 0
    assert_same(shardckpt.read(url), state)


def test_a_missing_bucket_is_no_first_run(server):
    for call in (shardckpt.save, shardckpt.resume):
        with pytest.raises(shardckpt.StorageError, match="bucket or device does not exist"):
            call({"x": 1}, server.url.replace("bucket", "no-such-bucket/run"))


def test_listings_are_paged_and_damage_is_passed_over(url, monkeypatch):
    monkeypatch.setattr("shardckpt.storage.buckets.PAGE_KEYS", 2)
    for step in (1, 2, 3):
        newest = locate(shardckpt.save(tensors(step), url, step=step).path)
    assert [(each.step, each.status) for each in shardckpt.checkpoints(url)] == [(n, "committed") for n in (1, 2, 3)]
    name, entry = next(each for each in newest.list().items() if each[0].endswith(".safetensors"))
    (newest / name).remove()
    (newest / name).write(bytes(entry.size))
    assert shardckpt.resume(blank(tensors(0)), url) == 2


def save_and_load(url):
    return save_mixed(url), load_mixed(url, [])


def test_two_ranks_save_and_resume_and_one_reads_it_whole(server, url):
    results = on_ranks(2, save_and_load, url, environment=server.environment)
    assert [loaded for _, loaded in results] == [(rank * 10, drawn) for rank, (drawn, _) in enumerate(results)]
    assert_same(shardckpt.read(url)["rows"], torch.arange(60.0).view(12, 5))
