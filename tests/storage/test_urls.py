"""Where a URL leads, and what of it may be shown."""

import errno
import logging
import uuid
from datetime import datetime, timezone

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options
from support.proxy import connecting_with
from support.trees import assert_same, tensors

import shardckpt
from shardckpt.integrations.lightning_folders import is_folder
from shardckpt.storage.location import locate

pytestmark = pytest.mark.xdist_group("servers")


class Hosts(MemoryFileSystem):
    """Reads URLs as HDFS and SFTP do, and has other files on each host."""

    protocol, stores = "hosts", {}
    _get_kwargs_from_urls = staticmethod(lambda url: infer_storage_options(url) | {"path": None})
    _strip_protocol = classmethod(lambda _, url: infer_storage_options(url)["path"].rstrip("/"))

    def __init__(self, host=None, port=None, password=None, **_):
        super().__init__()
        if host == "locked":
            raise RuntimeError(f"{password} is wrong")
        self.store, self.pseudo_dirs = self.stores.setdefault((host, port), ({}, [""]))


@pytest.fixture(autouse=True)
def hosts():
    Hosts.stores.clear()
    Hosts.clear_instance_cache()
    fsspec.register_implementation("hosts", Hosts, clobber=True)


def everything_said(raised, caplog):
    return f"{raised.value} {raised.value.__cause__!r} {raised.value.__cause__} {caplog.text}"


@pytest.mark.oldest
def test_each_host_and_port_is_a_place_of_its_own():
    urls = [f"hosts://{host}/home/me@example.org/run" for host in ("alpha", "beta", "alpha:9000")]
    for step, url in enumerate(urls, 1):
        assert shardckpt.save({"x": step}, url + "/", step=step).path == f"{url}/step-0000000{step}"
    assert [[each.step for each in shardckpt.checkpoints(url)] for url in urls] == [[1], [2], [3]]
    assert {("alpha", None), ("beta", None), ("alpha", 9000)} <= Hosts.stores.keys()


@pytest.mark.parametrize(
    "url",
    [
        "memory://me:hunter2@bucket/run",
        "s3://me:hunter2@bucket/run",
        "s3://me:hunter2@bucket:9000/run",
        "s3://me:hunter2/more@bucket/run",
        "s3://me:12/hunter2@bucket/run",
        "s3://hunter2@bucket/run",
        "az://bucket/run?sig=hunter2",
        "az://bucket:hunter2@account.dfs.core.windows.net/run",
        "https://hunter2@127.0.0.1:1/run",
        "hosts://me:hunter2/more@host/run",
        "hosts://me:more@hunter2/more@host/run",
        "hosts://me:hunter2#@host/run",
        "hosts://me:hunter2@host:port/run",
        "hosts://me:hunter2@host/run\0",
        "simplecache::hosts://me:hunter2@host/run",
        "unknown://me:hunter2@host/run",
    ],
)
def test_a_secret_that_cannot_be_used_is_refused_and_not_repeated(url, caplog):
    with pytest.raises((shardckpt.UsageError, shardckpt.UnsupportedError)) as raised:
        locate(url)
    assert "hunter2" not in everything_said(raised, caplog)


def test_a_library_that_quotes_the_password_is_not_repeated(caplog):
    with pytest.raises(shardckpt.StorageError, match="hosts://me@locked:22/run") as raised:
        shardckpt.save({"x": 1}, "hosts://me:hunter2@locked:22/run")
    assert "hunter2" not in everything_said(raised, caplog)


def test_lightning_s_look_at_a_folder_does_not_repeat_the_password(caplog):
    with pytest.raises(shardckpt.StorageError, match="look at hosts://me@locked/run") as raised:
        is_folder("hosts://me:hunter2@locked/run")
    assert "hunter2" not in everything_said(raised, caplog)


@pytest.mark.parametrize("stamp", [1234, 1234.0, datetime.fromtimestamp(1234, timezone.utc)])
def test_a_file_s_time_is_read_in_each_form_that_filesystems_give(monkeypatch, stamp):
    monkeypatch.setattr(Hosts, "info", lambda *_: {"type": "file", "size": 1, "mtime": stamp})
    assert locate("hosts://alpha/file").stat().modified == 1234


def test_a_password_logs_in_and_shows_nowhere(sftp_server, run, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "shardckpt")
    url, password = f"{sftp_server.url}/{uuid.uuid4().hex}", sftp_server.PASSWORD
    with pytest.raises(shardckpt.StorageError, match="AuthenticationException") as raised:
        shardckpt.checkpoints(url.replace(password, "hunter2"))
    assert raised.value.errno == errno.EACCES and "trying again" not in caplog.text
    result = shardckpt.save(tensors(1), url, step=1)
    assert (sftp_server.folder / url.rpartition("/")[2] / "step-00000001/manifest").exists()
    assert_same(shardckpt.read(result.path), tensors(1))
    monkeypatch.setattr("shardckpt.run.space.is_short", lambda place, _: place.is_remote)
    spare = shardckpt.save(tensors(2), url, step=2, fallback=run).path
    home = shardckpt.run.folders.examine(locate(spare)).summary.home
    said = f"{result} {shardckpt.checkpoints(url)} {home} {everything_said(raised, caplog)}"
    assert home.startswith("sftp://me@127.0.0.1") and password not in said and "hunter2" not in said


def test_a_dropped_ssh_connection_is_made_again(sftp_server, caplog):
    file = locate(f"{sftp_server.url}/{uuid.uuid4().hex}")
    file.write(b"abc")
    file.storage._idle *= 9  # more than there are retries
    for connection in file.storage._idle:
        connection.client.close()
    assert file.read(9) == b"abc" and "trying again" in caplog.text


def test_azure_s_long_forms_name_the_account(azure_server):
    name = uuid.uuid4().hex
    with connecting_with(azure_server.environment):
        shardckpt.save({"x": 1}, f"abfss://bucket@dummy.dfs.core.windows.net/{name}")
        for url in (f"az://bucket/{name}", f"abfs://dummy.blob.core.windows.net/bucket/{name}"):
            assert shardckpt.read(url) == {"x": 1}
        with pytest.raises(shardckpt.UsageError, match="names the account other"):
            shardckpt.read(f"abfss://bucket@other.dfs.core.windows.net/{name}")


@pytest.mark.slow
@pytest.mark.parametrize("settings", [None, "AccountKey=hunter2"])
def test_azure_without_usable_settings_says_what_to_set(settings, caplog):
    environment = {"AZURE_STORAGE_CONNECTION_STRING": settings, "AZURE_STORAGE_ACCOUNT_NAME": None}
    with connecting_with(environment | {"AZURE_STORAGE_ANON": "true"}), pytest.raises(shardckpt.UsageError) as raised:
        shardckpt.checkpoints("az://bucket/run")
    assert "AZURE_STORAGE_ACCOUNT_NAME" in str(raised.value) and "hunter2" not in everything_said(raised, caplog)
