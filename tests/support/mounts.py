"""Real filesystems, made for one test. Each skips where the machine does not allow it."""

import fcntl
import json
import os
import struct
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

_SHUT_DOWN, _NO_LOG_FLUSH = 0x8004587D, 2


def command(*arguments):
    try:
        subprocess.run(list(map(str, arguments)), check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"needs root and {arguments[0]}: {getattr(error, 'stderr', error)}")


@contextmanager
def mounted(folder, *arguments):
    folder.mkdir(exist_ok=True)
    command("mount", *arguments, folder)
    try:
        yield folder
    finally:
        subprocess.run(["umount", folder], check=True)


def tmpfs(folder, megabytes):
    return mounted(folder, "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs")


def image(file, kind, megabytes):
    with open(file, "xb") as opened:
        opened.truncate(megabytes << 20)
    command(f"mkfs.{kind}", "-q", file)
    return file


def cut_the_power(mount, file):
    """Stops the ext4 filesystem in the image `file` at once, without flushing its log."""
    descriptor = os.open(mount, os.O_RDONLY)
    try:
        device = os.fstat(descriptor).st_dev
        backing = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/loop/backing_file").read_text()
        assert os.path.samefile(backing.strip(), file)
        fcntl.ioctl(descriptor, _SHUT_DOWN, struct.pack("I", _NO_LOG_FLUSH))
    finally:
        os.close(descriptor)


class Fuse:
    def __init__(self, root, backing):
        self.path, self.backing, self._faults = root / "mount", backing or root / "backing", root / "faults.json"
        self.fail()

    def fail(self, **faults):
        self._faults.write_text(json.dumps({**faults, "nonce": time.monotonic()}))


@contextmanager
def fuse(root, backing=None):
    if not find_spec("mfusepy") or not os.access("/dev/fuse", os.W_OK):
        pytest.skip("needs mfusepy and /dev/fuse")
    root.mkdir(exist_ok=True)
    mount = Fuse(root, backing)
    mount.path.mkdir()
    mount.backing.mkdir(exist_ok=True)
    script = Path(__file__).with_name("fuse_mount.py")
    server = subprocess.Popen([sys.executable, script, mount.backing, mount.path, root / "faults.json"])
    try:
        while not os.path.ismount(mount.path):
            if server.poll() is not None:
                pytest.skip("cannot mount FUSE here")
            time.sleep(0.02)
        yield mount
    finally:
        server.terminate()
        server.wait()
