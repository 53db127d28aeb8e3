"""The folders of all machines as one storage. Only the first rank lists or changes it, and every rank reads."""

import errno
import os
import posixpath
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import cast

from shardckpt.format import envelope, limits, names
from shardckpt.format.index import index_name
from shardckpt.host.workspace import Workspace
from shardckpt.nodes.census import Tenant
from shardckpt.nodes.cluster import Cluster, PeerFiles
from shardckpt.nodes.machines import Machines, find_machines
from shardckpt.ranks.team import Team
from shardckpt.saving.options import LocalTier
from shardckpt.storage.interface import Entry, File, Space, Storage
from shardckpt.storage.location import Location, PathLike, locate
from shardckpt.storage.node_local import Holders, NodeLocal, SpreadStorage


@dataclass(frozen=True, kw_only=True)
class TierDir(NodeLocal):
    """A NodeLocal as one run's local tier. The checkpoints of the steps in `needed` are not pruned."""

    tier: LocalTier
    needed: Collection[int] = ()


def locate_run(dir: PathLike | NodeLocal) -> Location:
    """That of a NodeLocal works only inside `joined`."""
    if not isinstance(dir, NodeLocal):
        return locate(dir)
    root = locate(dir.path)
    tenant = Tenant(dir.tier.run, dir.tier.home) if isinstance(dir, TierDir) else None
    return Location(cast(Storage, Spread(root, int(dir.copies), tenant)), root.path)


@contextmanager
def joined(location: Location | None, team: Team, workspace: Workspace, is_writing: bool = False) -> Iterator[None]:
    """Every rank enters it. For a folder that they share, it does nothing."""
    with ExitStack() as stack:
        if location and isinstance(spread := location.storage, Spread):
            machines = Machines(find_machines(team, spread.root, is_writing, spread.tenant), team.rank, spread.copies)
            spread.join(stack.enter_context(Cluster(team, spread.root, machines, workspace)))
        yield


class Spread(SpreadStorage):
    """Its paths are those of this rank's own folder. Above that, it is this machine's filesystem."""

    def __init__(self, root: Location, copies: int, tenant: Tenant | None) -> None:
        self.root, self.copies, self.tenant = root, copies, tenant

    def join(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._holders: dict[str, Holders] = {}
        self._peers: dict[int, PeerFiles] = {}

    def below_the_root(self, path: str) -> str:
        return path.removeprefix(self.root.path).lstrip("/")

    def _is_above(self, path: str) -> bool:
        return not f"{path}/".startswith(f"{self.root.path}/")

    def names(self, folder: str) -> Collection[str]:
        return self.list(folder).keys()

    def is_link(self, path: str) -> bool:
        return self.root.storage.is_link(path)

    def stat(self, path: str) -> Entry:
        if self._is_above(path):
            return self.root.storage.stat(path)
        folder, name = posixpath.split(path)
        if names.is_content(name):
            found = [Entry(False, held[0], 0.0, None)] if (held := self.holders_in(folder).get(name)) else []
        else:
            found = [Entry(*each) for each in self.cluster.ask_all("stat", self.below_the_root(path)).values() if each]
        if not found:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return max(found, key=lambda entry: entry.size)

    @contextmanager
    def open(self, path: str) -> Iterator[File]:
        """For small files. Whoever reads a shard has its digests, and asks for its `copies_of`."""
        data = None
        for storage, there in self._each_copy_of(path):
            with suppress(FileNotFoundError):
                size = min(storage.stat(there).size, limits.METADATA_STORED_BYTES + 1)
                if _is_intact(posixpath.basename(path), data := Location(storage, there).read(size)):
                    break
        if data is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        yield _InMemory(data)

    def _each_copy_of(self, path: str) -> Iterator[tuple[Storage, str]]:
        """Mostly this machine has it, and nobody has to be asked."""
        with suppress(FileNotFoundError):
            yield self._copy_on(self.cluster.machines.own, path)
        yield from self.copies_of(path)

    def copies_of(self, path: str) -> list[tuple[Storage, str]]:
        folder, name = posixpath.split(path)
        own, count = self.cluster.machines.own, len(self.cluster.machines.all)
        _, holders = self.holders_in(folder).get(name, (0, ()))
        return [self._copy_on(number, path) for number in sorted(holders, key=lambda number: (number - own) % count)]

    def _copy_on(self, number: int, path: str) -> tuple[Storage, str]:
        if number == self.cluster.machines.own:
            return self.root.storage, self.cluster.own.at(self.below_the_root(path)).path
        peer = self._peers.setdefault(number, PeerFiles(self.cluster, number))
        return cast(Storage, peer), f"{peer.root}/{self.below_the_root(path)}"

    def holders_in(self, folder: str) -> Holders:
        if folder not in self._holders:
            self.list(folder)
        return self._holders[folder]

    def learn(self, folder: str, holders: Holders) -> None:
        self._holders[folder] = holders

    @property
    def is_worth_sharing(self) -> bool:
        machines = self.cluster.machines
        return machines.copies < len(machines.all) and any(len(machine.ranks) > 1 for machine in machines.all)

    def make_folder(self, folder: str) -> None:
        below = self.below_the_root(folder)
        is_taken = any(below in machine.renamed for machine in self.cluster.machines.all)
        if is_taken or not below or self._is_above(folder):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), folder)
        self.cluster.ask_all("make_folder", below, each_has_it=True)

    def write(self, path: str, data: bytes | memoryview) -> None:
        """On all machines that have its folder, or on none."""
        folder, name = posixpath.split(path)
        self._holders.pop(folder, None)
        if not data:
            self.cluster.ask_all("touch", self.below_the_root(path))
            return
        try:
            self.cluster.ask_all("write", self.below_the_root(path), bytes(data), each_has_it=name == names.MANIFEST)
        except OSError as error:
            with suppress(OSError):
                if not isinstance(error, FileExistsError):
                    self.remove(path)
            raise

    def sync(self, path: str) -> None:
        if not self._is_above(path):  # each machine has seen to that as it joined
            self.cluster.ask_all("sync", self.below_the_root(path))

    def remove(self, path: str) -> None:
        self.remove_several(posixpath.dirname(path), [posixpath.basename(path)])

    def remove_several(self, folder: str, files: Collection[str]) -> None:
        self._holders.pop(folder, None)
        if files:
            with suppress(FileNotFoundError):
                self.cluster.ask_all("remove", self.below_the_root(folder), list(files))

    def remove_folder(self, folder: str) -> None:
        self.cluster.ask_all("remove_folder", self.below_the_root(folder))

    def space(self, folder: str) -> Space | None:
        return None  # each machine has its own

    def list(self, folder: str) -> dict[str, Entry]:
        if self._is_above(folder):
            return self.root.storage.list(folder)
        listed = self.cluster.list_all(self.below_the_root(folder))
        self._holders[folder] = {name: (each.size, each.machines) for name, each in listed.items()}
        return {name: each.entry for name, each in listed.items()}


def _is_intact(name: str, data: bytes) -> bool:
    if name.endswith(names.INDEX_SUFFIX):
        return index_name(data) == name
    return envelope.is_intact(envelope.MANIFEST_MAGIC if name == names.MANIFEST else envelope.METRICS_MAGIC, data)


class _InMemory:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def read_into(self, view: memoryview, position: int) -> int:
        part = self._data[position : position + len(view)]
        view[: len(part)] = part
        return len(part)

    def is_cached(self, position: int, length: int) -> bool:
        return True

    def bypass_cache(self) -> None:
        pass
