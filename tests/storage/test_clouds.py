"""Replies and settings that only one of the clouds has."""

import errno
import json
import threading
import uuid

import pytest
from support.proxy import connecting_with, in_front_of
from support.s3_server import KEY, SECRET, USER_KEY
from support.trees import assert_same, tensors

import shardckpt
from shardckpt.storage import location
from shardckpt.storage.location import locate

pytestmark = pytest.mark.xdist_group("servers")


@pytest.fixture
def path():
    return f"bucket/{uuid.uuid4().hex}"


def s3_error(code, status=400):
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


@pytest.mark.oldest
def test_s3_refusals_that_pass_are_retried_and_others_are_not(s3_server, path):
    codes = ("IncompleteBody", "BadDigest", "RequestTimeout", "Throttling", "ThrottlingException", "SlowDown")
    others = [s3_error("RequestTimeTooSkewed", 403), s3_error("ConditionalRequestConflict", 409)]
    with in_front_of(s3_server) as proxy:
        for number, reply in enumerate([*map(s3_error, codes), *others]):
            left, file = proxy.once("PUT", reply, reply), locate(f"s3://{path}/{number}")
            file.write(b"abc")
            assert not left and file.read(9) == b"abc"
        proxy.once("PUT", s3_error("InvalidArgument"))
        with pytest.raises(shardckpt.StorageError, match="S3 said InvalidArgument"):
            shardckpt.save({"x": 1}, f"s3://{path}/run")


@pytest.mark.oldest
def test_s3_without_conditional_puts_still_writes_over_nothing(s3_server, path):
    with in_front_of(s3_server) as proxy:
        proxy.interfere = lambda _, headers: s3_error("NotImplemented", 501) if "If-None-Match" in headers else None
        locate(f"s3://{path}").write(b"abc")
        with pytest.raises(FileExistsError):
            locate(f"s3://{path}").write(b"other")


@pytest.mark.oldest
@pytest.mark.parametrize("refusal", [s3_error("ExpiredToken"), s3_error("InvalidAccessKeyId", 403)])
def test_s3_credentials_that_rotate_in_a_file_are_read_again(s3_server, path, tmp_path, refusal, monkeypatch):
    def rotate_to(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n")

    def expire(key):
        proxy.interfere = lambda _, headers: refusal if f"={key}/" in headers["Authorization"] else None

    in_the_file = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    in_the_file["AWS_SHARED_CREDENTIALS_FILE"] = str(tmp_path / "keys")
    with in_front_of(s3_server) as proxy, connecting_with(in_the_file):
        rotate_to(USER_KEY)
        assert shardckpt.resume({"x": 1}, f"s3://{path}") == 0
        expire(USER_KEY)
        rotate_to(KEY)
        newest = locate(shardckpt.save(tensors(1), f"s3://{path}", step=1).path)
        # This time the file is late, and the request that is refused is a HEAD, whose reply names no cause.
        expire(KEY)
        with monkeypatch.context() as patch:
            patch.setattr(location, "pause", lambda _: rotate_to(USER_KEY))
            assert (newest / "manifest").stat().size
        expire(USER_KEY)
        with pytest.raises(shardckpt.StorageError, match="permission was denied.*credentials"):
            shardckpt.read(f"s3://{path}")


@pytest.mark.oldest
@pytest.mark.parametrize("wrong", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_s3_keys_are_explained_and_never_shown(s3_server, path, wrong):
    with connecting_with({wrong: "not-the-key"}), pytest.raises(shardckpt.StorageError) as raised:
        shardckpt.resume({"x": 1}, f"s3://{path}")
    message = f"{raised.getrepr(chain=True, style='line')} {raised.value}"
    assert raised.value.errno == errno.EACCES and "credentials" in message
    assert not any(secret in message for secret in (KEY, SECRET, "not-the-key"))


def test_an_s3_server_that_restarts_in_mid_save(s3_server, path, small_shards, monkeypatch, caplog):
    monkeypatch.setattr(location, "BACKOFF_SECONDS", (0.5,) * 120)
    restart = threading.Thread(target=s3_server.start)

    def stop_the_server(done, total):
        if done > total / 3 and restart.ident is None:
            s3_server.stop()
            restart.start()

    shardckpt.save(tensors(0, count=30), f"s3://{path}", step=1, progress=stop_the_server)
    restart.join()
    assert "trying again" in caplog.text
    assert_same(shardckpt.read(f"s3://{path}"), tensors(0, count=30))


def test_gcs_listings_and_copies_go_on_with_a_token(gcs_server, path):
    def reply(**fields):
        return 200, {}, json.dumps(fields).encode()

    with in_front_of(gcs_server) as proxy:
        folder = locate(f"gs://{path}")
        (folder / "file").write(b"abc")
        proxy.once("GET", reply(prefixes=["run/first/"], nextPageToken="page-2"))
        assert folder.names() == {"first", "file"} and "pageToken=page-2" in proxy.lines[-1]
        proxy.once("POST", reply(done=False, rewriteToken="part-2"))
        assert (folder / "copy").link_from(folder / "file") and "rewriteToken=part-2" in proxy.lines[-1]
        assert (folder / "copy").read(9) == b"abc"


@pytest.mark.parametrize("outcome", ["success", "failed"])
def test_an_azure_copy_counts_only_once_it_has_finished(azure_server, path, outcome):
    with in_front_of(azure_server) as proxy:
        folder = locate(f"az://{path}")
        (folder / "file").write(b"abc")
        replies = [(202, "pending"), (200, "pending"), (200, outcome)]
        left = proxy.once("/copy$", *((status, {"x-ms-copy-status": state}, b"") for status, state in replies))
        assert (folder / "copy").link_from(folder / "file") == (outcome == "success") and not left
        assert proxy.lines[-1].startswith("DELETE") == (outcome == "failed")


def test_a_wrong_azure_key_is_explained_and_never_shown(azure_server, path):
    ((name, settings),) = azure_server.environment.items()
    with connecting_with({name: settings.replace(azure_server.KEY, "d3Jvbmc=")}):
        with pytest.raises(shardckpt.StorageError, match="permission was denied") as raised:
            shardckpt.resume({"x": 1}, f"az://{path}")
    assert "d3Jvbmc" not in str(raised.value)
