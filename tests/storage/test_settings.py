"""What the user has set for a cloud reaches every request, and every upload has a checksum."""

import base64
import errno
import hashlib
import json
import uuid
import zlib

import pytest
from support.memory_bucket import MemoryBucket
from support.proxy import connecting_with, in_front_of
from support.runs import fill, state, steps
from support.s3_server import KEY, SECRET

import shardckpt
from shardckpt.cli.main import app
from shardckpt.storage.clouds import FOLDER
from shardckpt.storage.location import locate

pytestmark = pytest.mark.xdist_group("servers")


def recording(proxy):
    requests = []
    proxy.interfere = lambda line, headers: requests.append((line, headers))
    return requests


@pytest.mark.oldest
@pytest.mark.parametrize("is_configured", [True, False])
def test_s3fs_s_settings_go_with_every_request(s3_server, monkeypatch, is_configured):
    settings = {"s3_additional_kwargs": {"CacheControl": "ours"}, "requester_pays": True}
    settings["config_kwargs"] = {"user_agent_extra": "our-team"}
    if is_configured:
        monkeypatch.setitem(pytest.importorskip("fsspec").config.conf, "s3", settings)
    url, given = f"s3://bucket/{uuid.uuid4().hex}", {"storage_options": None if is_configured else settings}
    with in_front_of(s3_server) as proxy:
        requests = recording(proxy)
        for step in (1, 2):
            shardckpt.save(state(7), url, step=step, keep=1, **given)
        assert shardckpt.resume(state(), url, **given) == 2
    assert any("x-amz-copy-source" in headers for _, headers in requests)
    for line, headers in requests:
        assert headers["x-amz-request-payer"] == "requester" and "our-team" in headers["User-Agent"]
        assert not line.startswith("PUT") or headers["Cache-Control"] == "ours"


def test_over_https_the_checksum_is_a_header():
    s3 = pytest.importorskip("shardckpt.storage.s3")
    connection, sent = s3.Connection({"endpoint_url": "https://127.0.0.1:1", "key": KEY, "secret": SECRET}), []

    def stop(request, **_):
        sent.append(request.headers)
        raise InterruptedError

    connection._client.meta.events.register("before-send.s3", stop)
    with pytest.raises(InterruptedError):
        connection.create(s3.Key("bucket", "file"), b"abc")
    expected = base64.b64encode(zlib.crc32(b"abc").to_bytes(4, "big"))
    assert "Content-Encoding" not in sent[0] and sent[0]["x-amz-checksum-crc32"] == expected


def test_storage_options_go_wherever_a_url_does(s3_server, capsys):
    first, second = (f"s3://bucket/{uuid.uuid4().hex}" for _ in range(2))
    direct = {"endpoint_url": s3_server.environment["AWS_ENDPOINT_URL"], "key": KEY, "secret": SECRET}
    with in_front_of(s3_server) as proxy, connecting_with({"AWS_SECRET_ACCESS_KEY": "wrong"}):
        given = {"storage_options": direct}
        fill(first, 1, 2, **given)
        shardckpt.pin(first, **given), shardckpt.unpin(first, **given), shardckpt.prune(first, keep=2, **given)
        assert shardckpt.verify(first, **given).ok and shardckpt.read(first, **given)["w"][0] == 2
        shardckpt.convert(first, f"{second}-files/a.pt", **given)
        shardckpt.average([first, f"{second}-files/a.pt"], f"{second}-mean/", **given)
        assert not shardckpt.diff(first, f"{second}-files/a.pt", **given) and not proxy.lines

        by_url = {first: direct, second: {**direct, "endpoint_url": f"http://127.0.0.1:{proxy.server_port}"}}
        app(["cp", first, second, "--storage-options", json.dumps(by_url)], standalone_mode=False)
        assert steps(second, **given) == [2] and proxy.lines
        assert not any(first.rpartition("/")[2] in line for line in proxy.lines)
    assert SECRET not in capsys.readouterr().out


def test_wrong_storage_options_are_not_repeated(run):
    with pytest.raises(shardckpt.UsageError, match="storage_options is") as raised:
        fill(run, 1, storage_options=f"secret={SECRET}")
    assert SECRET not in str(raised.value)


def test_gcs_gets_a_crc32c_and_a_mismatch_is_retried(gcs_server):
    said = {
        "error": {"errors": [{"reason": "invalid"}], "message": 'Provided CRC32C "a" doesn\'t match calculated CRC32C.'}
    }
    file = f"gs://bucket/{uuid.uuid4().hex}"
    with in_front_of(gcs_server) as proxy:
        requests = recording(proxy)
        locate(f"{file}-1").write(b"123456789")
        assert requests[-1][1]["X-Goog-Hash"] == "crc32c=4waSgw=="  # 0xE3069283, the check value of CRC-32C
        left = proxy.once("POST", (400, {}, json.dumps(said).encode()))
        locate(file).write(b"abc")
        assert not left and locate(file).read(9) == b"abc"


def test_azure_gets_an_md5_with_each_block(azure_server, monkeypatch):
    monkeypatch.setattr("shardckpt.storage.azure.BLOCK_BYTES", 4)
    with in_front_of(azure_server) as proxy:
        requests = recording(proxy)
        for data in (b"abc", b"defghi"):
            locate(f"az://bucket/{uuid.uuid4().hex}").write(data)
    expected = [base64.b64encode(hashlib.md5(part).digest()).decode() for part in (b"abc", b"defg", b"hi")]
    assert [headers["Content-MD5"] for line, headers in requests if "blocklist" not in line] == expected


class KeepingFolders(MemoryBucket):
    """As an Azure account with a hierarchical namespace does."""

    def __init__(self):
        super().__init__()
        self.folders = set()

    def _put(self, key, data):
        super()._put(key, data)
        self.folders.add(key.name.rpartition("/")[0])

    def head(self, key):
        return FOLDER if key.name in self.folders else super().head(key)

    def page(self, query):
        page = super().page(query)
        inside = {f"{name}/" for name in self.folders if f"{name.rpartition('/')[0]}/" == query.prefix.name}
        return page if query.is_flat else page._replace(folders=sorted({*page.folders, *inside}))

    def delete_folder(self, key):
        if key.name not in self.folders:
            raise FileNotFoundError(errno.ENOENT, "No such folder")
        self.folders.remove(key.name)


def test_a_real_folder_goes_with_its_checkpoint():
    fill((bucket := KeepingFolders()) / "run", 1, 2, 3, keep=1)
    assert bucket.folders == {"run/step-00000003"}
