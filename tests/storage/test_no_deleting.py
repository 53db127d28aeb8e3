"""Credentials that may do everything but delete: by a real bucket policy on S3, and by each other cloud's reply."""

import json
import uuid
from contextlib import contextmanager
from functools import partial

import pytest
from support.callbacks import stop_halfway
from support.proxy import connecting_with, in_front_of
from support.s3_server import USER_KEY
from support.trees import assert_same, blank, tensors

import shardckpt
from shardckpt.storage.location import locate

pytestmark = [pytest.mark.xdist_group("servers"), pytest.mark.system]


@contextmanager
def by_policy(server, url):
    objects = f"arn:aws:s3:::{url.removeprefix('s3://')}/*"
    rule = {"Effect": "Deny", "Principal": "*", "Action": "s3:DeleteObject", "Resource": objects}
    client = server.client()
    client.put_bucket_policy(Bucket="bucket", Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    try:
        with connecting_with({"AWS_ACCESS_KEY_ID": USER_KEY}):
            yield
    finally:
        client.delete_bucket_policy(Bucket="bucket")


@contextmanager
def by_reply(server, url):
    refusal = 403, {"x-ms-error-code": "AuthorizationPermissionMismatch"}, b""
    with in_front_of(server) as proxy:
        proxy.interfere = lambda line, _: refusal if line.startswith("DELETE") else None
        yield


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.oldest), "gcs", "azure"])
def bucket(request):
    server = request.getfixturevalue(f"{request.param}_server")
    url = f"{server.url}/{uuid.uuid4().hex}"
    return url, partial(by_policy if request.param == "s3" else by_reply, server, url)


def statuses(url):
    return [(each.step, each.status) for each in shardckpt.checkpoints(url)]


def test_saves_commit_with_one_warning_and_others_can_prune(bucket, caplog):
    url, forbidden = bucket
    first = locate(shardckpt.save(tensors(1), url, step=1).path)
    before = first.names()
    with forbidden():
        for step in (2, 3):
            shardckpt.save(tensors(step), url, step=step, keep=1, pin="best")
        (warning,) = caplog.messages
        assert "nothing is pruned" in warning and "DeleteObject" in warning
        assert statuses(url) == [(step, "committed") for step in (1, 2, 3)]
        assert_same(shardckpt.read(url, step="best"), tensors(3))
        with pytest.raises(shardckpt.StorageError, match="permission was denied"):
            shardckpt.prune(url, keep=1)
    assert first.names() == before
    shardckpt.unpin(url, step=2)
    shardckpt.prune(url, keep=1)
    assert statuses(url) == [(3, "committed")]


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_an_interrupted_save_is_repeated_in_a_new_folder(bucket, small_shards):
    (url, forbidden), state = bucket, tensors(0, count=20)
    with forbidden():
        with pytest.raises(KeyboardInterrupt):
            shardckpt.save(state, url, step=1, progress=stop_halfway)
        result = shardckpt.save(state, url, step=1)
        assert result.path.endswith("step-00000001-2") and result.bytes_reused > result.bytes_written
        assert_same(shardckpt.read(url), state)


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_a_marked_checkpoint_with_a_bad_manifest_is_damaged_and_no_debris(bucket):
    url, forbidden = bucket
    with forbidden():
        path = shardckpt.save(tensors(1), url, step=1).path
    manifest = locate(path) / "manifest"
    manifest.remove()
    manifest.write(b"")
    assert "incomplete" in locate(path).names() and statuses(url) == [(1, "damaged")]
    with pytest.raises(shardckpt.DamagedError):
        shardckpt.resume(blank(tensors(0)), url)
    shardckpt.save(tensors(2), url, step=2, keep=1)
    assert statuses(url) == [(1, "damaged"), (2, "committed")]
