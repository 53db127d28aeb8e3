"""Two clients' mounts of one network filesystem, whose servers listen on 127.0.0.1."""

import os
import subprocess
import time
from contextlib import ExitStack, contextmanager

from support.servers import Server

# The clients' caches are those that `gluster volume create` switches on.
_CLIENT_CACHES = ("write-behind", "open-behind", "quick-read", "md-cache", "io-threads")


def _volume(name, kind, below=(), options=()):
    lines = [f"volume {name}", f"type {kind}", *(f"option {option}" for option in options)]
    return "\n".join([*lines, *([f"subvolumes {' '.join(below)}"] if below else []), "end-volume\n"])


class Brick(Server):
    """A GlusterFS brick that is run from a volume file, so that no management daemon is needed."""

    programs = ("glusterfsd", "glusterfs")

    def command(self):
        (self.folder / "data").mkdir()
        listening = ("transport.socket.bind-address 127.0.0.1", f"transport.socket.listen-port {self.port}")
        access = ("transport-type tcp", "rpc-auth-allow-insecure on", "auth.addr.brick.allow 127.0.0.1")
        (self.folder / "brick.vol").write_text(
            _volume("posix", "storage/posix", options=[f"directory {self.folder}/data", "reserve 0"])
            + _volume("locks", "features/locks", ["posix"])
            + _volume("brick", "performance/io-threads", ["locks"])
            + _volume("server", "protocol/server", ["brick"], [*listening, *access])
        )
        return "glusterfsd", "--no-daemon", "--log-file=-", "--volfile", self.folder / "brick.vol"


@contextmanager
def _mounted(folder, *command):
    folder.mkdir()
    with open(f"{folder}.log", "w+") as log:
        client = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        try:
            while not os.path.ismount(folder):
                assert client.poll() is None, (log.seek(0), log.read()[-2000:])
                time.sleep(0.05)
            yield folder
        finally:
            subprocess.run(["umount", "--lazy", folder], capture_output=True)
            client.kill()
            client.wait()


@contextmanager
def gluster(root):
    """Files are spread over two bricks."""
    with ExitStack() as stack:
        text, top = "", "spread"
        for name in ("brick0", "brick1"):
            (root / name).mkdir()
            brick = Brick(root / name)
            brick.start()
            stack.callback(brick.stop)
            address = ("transport-type tcp", "remote-host 127.0.0.1", f"remote-port {brick.port}")
            text += _volume(name, "protocol/client", options=[*address, "remote-subvolume brick"])
        text += _volume(top, "cluster/distribute", ["brick0", "brick1"], ["min-free-disk 0%"])
        for cache in _CLIENT_CACHES:
            text, top = text + _volume(cache, f"performance/{cache}", [top]), cache
        (root / "client.vol").write_text(text)
        client = ("glusterfs", "--no-daemon", "--log-file=-", "--volfile", root / "client.vol")
        yield [stack.enter_context(_mounted(root / name, *client, root / name)) for name in "ab"]


@contextmanager
def seaweed(root, server):
    filer = f"-filer=127.0.0.1:{server.ports['filer.port']}.{server.ports['filer.port.grpc']}"
    client = ("weed", "mount", filer, f"-filer.path=/{root.name}", f"-cacheDir={root}")
    with ExitStack() as stack:
        yield [stack.enter_context(_mounted(root / name, *client, f"-dir={root / name}")) for name in "ab"]
