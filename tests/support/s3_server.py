"""A real S3 server, SeaweedFS, on 127.0.0.1 with dummy keys."""

import json
import socket
from contextlib import ExitStack, suppress

from .servers import Server

KEY, SECRET = "dummy-key-id", "dummy-secret-key"
USER_KEY = "dummy-user-key-id"  # no administrator, so a bucket's policy binds it
_PORTS = [f"{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]


class S3Server(Server):
    modules, programs, url = ("s3fs",), ("weed",), "s3://bucket"

    def __init__(self, folder):
        self.folder = folder
        with ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
            self.ports = {name: probe.getsockname()[1] for name, probe in zip(_PORTS, probes, strict=True)}
        self.port = self.ports["s3.port"]
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in ((KEY, ["Admin"]), (USER_KEY, ["Read", "Write", "List"]))
        ]
        (folder / "keys.json").write_text(json.dumps({"identities": identities}))

    def environment_for(self, port):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "NO_PROXY": "127.0.0.1",
        }

    def client(self):
        import botocore.session
        from botocore.config import Config

        endpoint, config = self.environment["AWS_ENDPOINT_URL"], Config(retries={"total_max_attempts": 1}, proxies={})
        return botocore.session.get_session().create_client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET, config=config
        )

    def command(self):
        options = {"dir": self.folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
        options |= {"master.volumeSizeLimitMB": 1024, "volume.max": 60, "volume.preStopSeconds": 0, **self.ports}
        options |= {"s3": "true", "s3.port.iceberg": 0, "s3.config": self.folder / "keys.json"}
        return "weed", "server", *(f"-{name}={value}" for name, value in options.items())

    def prepare(self):
        super().prepare()
        client = self.client()
        with suppress(Exception):
            client.create_bucket(Bucket="bucket")
        client.put_object(Bucket="bucket", Key="ready", Body=bytes(100_000))
