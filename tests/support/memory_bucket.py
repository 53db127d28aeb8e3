"""A bucket in memory, behind the real `BucketStorage`. Each request takes effect in one step, as on S3."""

import errno
from bisect import bisect_left, bisect_right
from itertools import count

from shardckpt.storage.buckets import BucketStorage
from shardckpt.storage.clouds import Page
from shardckpt.storage.interface import Entry
from shardckpt.storage.location import Location


class MemoryBucket:
    """`before(request, key)` is called ahead of each request, like that of a `Disk`."""

    def __init__(self):
        self._objects, self._versions = {}, count()
        self._sorted = None  # the keys, with some that are gone
        self._storage = BucketStorage(lambda: self, lambda error: None)
        self.heal()

    def __truediv__(self, name):
        return Location(self._storage, f"s3://bucket/{name}")

    def heal(self):
        self.before = lambda request, key: None

    def _find(self, key):
        if key.name not in self._objects:
            raise FileNotFoundError(errno.ENOENT, "No such key")
        return self._objects[key.name]

    def _put(self, key, data):
        self._objects[key.name] = data, Entry(False, len(data), 0.0, next(self._versions))
        self._sorted = None

    def page(self, query):
        self.before("page", query.prefix.name)
        files, folders, prefix = {}, set(), query.prefix.name
        self._sorted = names = self._sorted or sorted(self._objects)
        at = max(bisect_left(names, prefix), bisect_right(names, query.token or query.after))
        while at < len(names) and (name := names[at]).startswith(prefix):
            at += 1
            if name in self._objects:
                entry = self._objects[name][1]
                first, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and not query.is_flat:
                    folders.add(prefix + first + slash)
                    at = bisect_left(names, f"{prefix}{first}0")  # just past that folder
                else:
                    files[name] = entry
                    if len(files) == query.limit:
                        return Page(files, sorted(folders), name)
        return Page(files, sorted(folders), None)

    def head(self, key):
        self.before("head", key.name)
        return self._find(key)[1]

    def get(self, key, start, stop):
        self.before("get", key.name)
        return self._find(key)[0][start:stop]

    def create(self, key, data):
        self.before("create", key.name)
        if key.name in self._objects:
            raise FileExistsError(errno.EEXIST, "The key is taken")
        self._put(key, bytes(data))

    def copy(self, source, key):
        self.before("copy", key.name)
        self._put(key, self._find(source)[0])

    def delete(self, key):
        self.before("delete", key.name)
        self._objects.pop(key.name, None)

    def delete_folder(self, key):
        pass
