"""Emulators of GCS and Azure, and an SFTP server: each a process on 127.0.0.1, with dummy credentials or none."""

import base64
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path


class Server:
    """`url` is a place to write in, for a process that has `environment`."""

    modules, programs = (), ()

    def __init__(self, folder):
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    @classmethod
    def missing(cls):
        absent = [name for name in cls.modules if not find_spec(name)]
        return ", ".join(absent + [name for name in cls.programs if not shutil.which(name)])

    @property
    def environment(self):
        return self.environment_for(self.port)

    def environment_for(self, port):
        return {}

    def prepare(self):
        """Raises until the server is ready."""
        socket.create_connection(("127.0.0.1", self.port)).close()

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(list(map(str, self.command())), cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 90
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(Exception):
                return self.prepare()
            time.sleep(0.2)
        self.stop()
        raise RuntimeError((self.folder / "log").read_text()[-2000:])

    def stop(self):
        self.process.kill()
        self.process.wait()


class GcsServer(Server):
    modules, url = ("gcsfs", "gcp_storage_emulator"), "gs://bucket"

    def environment_for(self, port):
        return {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}"}

    def command(self):
        return sys.executable, "-I", Path(__file__).with_name("serve_gcs.py"), self.port, self.folder


class AzureServer(Server):
    modules, programs, url = ("adlfs",), ("azurite-blob", "env"), "az://bucket"
    KEY = base64.b64encode(b"dummy-account-key").decode()

    def environment_for(self, port):
        endpoint = f"http://127.0.0.1:{port}/dummy"
        return {"AZURE_STORAGE_CONNECTION_STRING": f"AccountName=dummy;AccountKey={self.KEY};BlobEndpoint={endpoint}"}

    def command(self):
        flags = ("--disableTelemetry", "--silent", "--skipApiVersionCheck", "--location", self.folder)
        address = ("--blobHost", "127.0.0.1", "--blobPort", self.port)
        return "env", f"AZURITE_ACCOUNTS=dummy:{self.KEY}", "azurite-blob", *flags, *address

    def prepare(self):
        from azure.storage.blob import BlobServiceClient

        (settings,) = self.environment.values()
        BlobServiceClient.from_connection_string(settings, retry_total=0).create_container("bucket")


class SftpServer(Server):
    modules, PASSWORD = ("asyncssh", "paramiko"), "dummy-password"

    @property
    def url(self):
        return f"sftp://me:{self.PASSWORD}@127.0.0.1:{self.port}"

    def command(self):
        return sys.executable, "-I", Path(__file__).with_name("serve_sftp.py"), self.port, self.folder, self.PASSWORD
