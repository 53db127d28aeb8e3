"""A disk in memory, as unkind as POSIX allows: what is not synced may be lost, in any order."""

import copy
import errno
import os
import random
import sys
import threading
from contextlib import contextmanager
from itertools import count

from shardckpt.storage.interface import Entry, Space
from shardckpt.storage.location import Location

_clock = count(1)


class Killed(BaseException):
    pass


class File:
    def __init__(self):
        self.data = self.durable = b""
        self.version = next(_clock)

    def read_into(self, view, position):
        data = self.data[position : position + len(view)]
        view[: len(data)] = data
        return len(data)

    def is_cached(self, position, length):
        return False

    def bypass_cache(self):
        pass


class Folder:
    def __init__(self):
        self.entries, self.durable, self.pending = {}, {}, []

    def set(self, name, node):
        _apply(self.entries, name, node)
        self.pending.append((name, node))


def _apply(entries, name, node):
    if node is None:
        entries.pop(name, None)
    else:
        entries[name] = node


def _error(number, path):
    return OSError(number, os.strerror(number), path)


def _caller():
    """The line of shardckpt that asked for a sync."""
    frame = sys._getframe(2)
    while frame.f_code.co_name in ("<lambda>", "_retrying", "sync"):
        frame = frame.f_back
    return f"{frame.f_code.co_name}+{frame.f_lineno - frame.f_code.co_firstlineno}"


class Disk:
    """`before(operation, path)` is called ahead of each operation. It may raise, or wait for another thread's."""

    def __init__(self, root=None):
        self.root = root or Folder()
        self.before = lambda operation, path: None
        self.ignored_sync = None
        self.syncs = set()
        self._lock = threading.RLock()

    def __truediv__(self, name):
        return Location(self, f"/{name}")

    def after_kill(self):
        """What the next process sees: everything, though not all of it is durable."""
        with self._lock:
            return Disk(copy.deepcopy(self.root))

    def after_power_cuts(self):
        """What may be left: none or all of the unsynced changes, each one alone, all but each one, and a random few."""
        changes = range(sum(len(folder.pending) for folder in self._folders()))
        chance = random.Random(len(changes))
        choices = [(), changes, *([one] for one in changes), *(set(changes) - {one} for one in changes)]
        choices += [[change for change in changes if chance.random() < 0.5] for _ in range(2)]
        for kept in dict.fromkeys(map(frozenset, choices)):
            disk, numbers = self.after_kill(), count()
            for folder in disk._folders():
                for change in folder.pending:
                    if next(numbers) in kept:
                        _apply(folder.durable, *change)
                folder.entries, folder.pending = dict(folder.durable), []
                for node in folder.entries.values():
                    if isinstance(node, File):
                        node.data = node.durable
            yield disk

    def after_crashes_in(self, act):
        """Calls `act`. Returns each distinct disk that a kill or a power cut may leave, while it runs or just after."""
        moments, distinct = [], {}
        self.before = lambda operation, _: operation in ("list", "stat", "open") or moments.append(self.after_kill())
        act(self)
        self.heal()
        for moment in (*moments, self):
            for image in (*moment.after_power_cuts(), moment.after_kill()):
                distinct.setdefault(image.fingerprint(), image)
        return list(distinct.values())

    def fingerprint(self, node=None):
        node = node or self.root
        if isinstance(node, File):
            return hash(node.data)
        return tuple(sorted((name, self.fingerprint(child)) for name, child in node.entries.items()))

    def _folders(self):
        found = [self.root]
        for folder in found:
            nodes = (*folder.durable.values(), *(node for _, node in folder.pending))
            found += [node for node in dict.fromkeys(nodes) if isinstance(node, Folder) and node not in found]
        return found

    def node(self, path):
        node = self.root
        for name in filter(None, path.split("/")):
            if not isinstance(node, Folder):
                raise _error(errno.ENOTDIR, path)
            if name not in node.entries:
                raise _error(errno.ENOENT, path)
            node = node.entries[name]
        return node

    @contextmanager
    def _doing(self, operation, path):
        self.before(operation, path)
        with self._lock:
            yield

    def _create(self, path, node):
        parent, name = self.node(os.path.dirname(path)), os.path.basename(path)
        if name in parent.entries or not name:
            raise _error(errno.EEXIST, path)
        parent.set(name, node)
        return node

    def _sync(self, node, site):
        self.syncs.add(site)
        if site != self.ignored_sync and isinstance(node, File):
            node.durable = node.data
        elif site != self.ignored_sync:
            node.durable, node.pending = dict(node.entries), []

    @staticmethod
    def _entry(node):
        return (
            Entry(True, 0, 0.0, None) if isinstance(node, Folder) else Entry(False, len(node.data), 0.0, node.version)
        )

    def list(self, folder):
        with self._doing("list", folder):
            if isinstance(node := self.node(folder), File):
                raise _error(errno.ENOTDIR, folder)
            return {name: self._entry(child) for name, child in node.entries.items()}

    def names(self, folder):
        return self.list(folder).keys()

    def is_link(self, path):
        return False

    def stat(self, path):
        with self._doing("stat", path):
            return self._entry(self.node(path))

    @contextmanager
    def open(self, path):
        with self._doing("open", path):
            file = self.node(path)
        yield file

    def make_folder(self, folder):
        with self._doing("make_folder", folder):
            self._create(folder, Folder())

    def write(self, path, data):
        with self._doing("create", path):
            file = self._create(path, File())
        if len(data):
            with self._doing("write", path):
                file.data = bytes(data)
            with self._doing("fsync", path):
                self._sync(file, "write " + os.path.basename(path).rpartition(".")[2])

    def link(self, source, path):
        with self._doing("link", path):
            self._create(path, self.node(source))

    def sync(self, path):
        site = _caller()
        with self._doing("sync", path):
            self._sync(self.node(path), site)

    def remove(self, path):
        with self._doing("remove", path):
            self.node(path)
            self.node(os.path.dirname(path)).set(os.path.basename(path), None)

    def remove_folder(self, folder):
        with self._doing("remove_folder", folder):
            if self.node(folder).entries:
                raise _error(errno.ENOTEMPTY, folder)
            self.node(os.path.dirname(folder)).set(os.path.basename(folder), None)

    def space(self, folder):
        return Space(1 << 40, "the test disk")

    def fail(self, at, error, for_good=False):
        """Makes operation number `at` raise, and with `for_good` all later ones."""
        numbers = count()

        def before(operation, path):
            number = next(numbers)
            if number == at or (for_good and number > at):
                raise _error(error, path) if isinstance(error, int) else error

        self.before = before

    def heal(self):
        self.before = lambda operation, path: None
