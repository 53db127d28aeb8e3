"""A real S3 server, SeaweedFS, on 127.0.0.1 with dummy keys."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

KEY, SECRET = "dummy-key-id", "dummy-secret-key"
_PORTS = [f"{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]


def is_installed():
    return shutil.which("weed") is not None


class S3Server:
    def __init__(self, folder):
        self.folder = folder
        with ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
            self.ports = {name: probe.getsockname()[1] for name, probe in zip(_PORTS, probes, strict=True)}
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
        }
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))

    def client(self):
        import botocore.session
        from botocore.config import Config

        endpoint, config = self.environment["AWS_ENDPOINT_URL"], Config(retries={"total_max_attempts": 1}, proxies={})
        return botocore.session.get_session().create_client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET, config=config
        )

    def start(self):
        options = {"dir": self.folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
        options |= {"master.volumeSizeLimitMB": 1024, "volume.max": 60, "volume.preStopSeconds": 0, **self.ports}
        options |= {"s3": "true", "s3.port.iceberg": 0, "s3.config": self.folder / "keys.json"}
        with open(self.folder / "log", "ab") as log:
            flags = [f"-{name}={value}" for name, value in options.items()]
            self.process = subprocess.Popen(["weed", "server", *flags], cwd=self.folder, stdout=log, stderr=log)
        client, deadline = self.client(), time.monotonic() + 90
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(Exception):
                client.create_bucket(Bucket="bucket")
            with suppress(Exception):
                return client.put_object(Bucket="bucket", Key="ready", Body=bytes(100_000))
            time.sleep(0.2)
        self.stop()
        raise RuntimeError((self.folder / "log").read_text()[-2000:])

    def stop(self):
        self.process.kill()
        self.process.wait()
