"""A FUSE passthrough that fails on request: `python fuse_mount.py BACKING MOUNT FAULTS.json`.

The file maps an operation to [errno or "short" or "corrupt", times], and is read again whenever it changes.
`remember` is [seconds, whether a listing is always fresh]: for that long, as on NFS, names that others add are missing.
"""

import errno
import json
import os
import sys
import time

import mfusepy

BACKING, MOUNT, FAULTS = sys.argv[1:]


class Passthrough(mfusepy.Operations):
    use_ns = True
    _text, _faults, _remembered = None, {}, {}

    def _setting(self, name):
        with open(FAULTS) as file:
            if (text := file.read()) != self._text:
                self._text, self._faults = text, json.loads(text)
        return self._faults.get(name, (0, 0))

    def _names(self, folder):
        """The folder's names, as this client believes them to be."""
        since, names = self._remembered.get(folder, (0, None))
        if names is None or time.monotonic() - since >= self._setting("remember")[0]:
            since, names = self._remembered[folder] = time.monotonic(), set(os.listdir(BACKING + folder))
        return names

    def _note(self, path):
        self._names(os.path.dirname(path)).add(os.path.basename(path))

    def _fault(self, operation):
        how, times = self._setting(operation)
        if not times:
            return None
        self._faults[operation] = how, times - 1
        if isinstance(how, int):
            raise mfusepy.FuseOSError(how)
        return how

    def getattr(self, path, fh=None):
        folder, name = os.path.split(path)
        if name and self._setting("remember")[0] and name not in self._names(folder):
            raise mfusepy.FuseOSError(errno.ENOENT)
        status = os.lstat(BACKING + path)
        times = {f"st_{kind}time": getattr(status, f"st_{kind}time_ns") for kind in "amc"}
        return {key: getattr(status, key) for key in ("st_mode", "st_size", "st_nlink", "st_uid", "st_gid")} | times

    def readdir(self, path, fh):
        if self._setting("remember")[1]:
            self._remembered.pop(path, None)
        return [".", "..", *self._names(path).intersection(os.listdir(BACKING + path))]

    def statfs(self, path):
        status = os.statvfs(BACKING)
        return {key: getattr(status, key) for key in ("f_bavail", "f_bfree", "f_blocks", "f_bsize", "f_frsize")}

    def mkdir(self, path, mode):
        self._fault("mkdir")
        self._note(path)
        os.mkdir(BACKING + path, mode)

    def rmdir(self, path):
        os.rmdir(BACKING + path)

    def unlink(self, path):
        os.unlink(BACKING + path)

    def create(self, path, mode, flags):
        self._fault("create")
        self._note(path)
        return os.open(BACKING + path, flags & ~os.O_DIRECT, mode)

    def open(self, path, flags):
        self._fault("open")
        return os.open(BACKING + path, flags & ~os.O_DIRECT)

    def read(self, path, size, offset, fh):
        self._fault("read")
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        how = self._fault("write")
        data = {"short": data[: len(data) // 2 + 1], "corrupt": bytes([data[0] ^ 1]) + data[1:]}.get(how, data)
        return os.pwrite(fh, data, offset)

    def fsync(self, path, datasync, fh):
        try:
            self._fault("fsync")
        except OSError:
            os.pwrite(fh, b"lost", 0)  # a failed fsync has dropped the data, and a second one would succeed
            raise

    def flush(self, path, fh):
        if os.fstat(fh).st_size and path.endswith(".safetensors"):
            self._fault("close")

    def release(self, path, fh):
        os.close(fh)

    def _refuse(self, *arguments):
        raise mfusepy.FuseOSError(errno.ENOTSUP)

    link = symlink = rename = chmod = chown = truncate = utimens = flock = lock = fallocate = _refuse


os.umask(0)
# direct_io also takes away shared mmap.
mfusepy.FUSE(Passthrough(), MOUNT, foreground=True, nothreads=True, direct_io=True, attr_timeout=0, entry_timeout=0)
