"""A save's side: each shard goes to several machines, and the manifest waits until all have theirs."""

import errno
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

from shardckpt.format import names
from shardckpt.format.index import ShardRecord
from shardckpt.host.workspace import Workspace
from shardckpt.nodes.cluster import Cluster
from shardckpt.nodes.own_folder import StoreOptions
from shardckpt.nodes.spread import Spread, joined
from shardckpt.ranks.peers import links_to_each_peer
from shardckpt.ranks.team import Team
from shardckpt.run.claims import Claim
from shardckpt.run.space import Need, Room
from shardckpt.saving.places import Places
from shardckpt.shards.writing.sources import EncodedShard
from shardckpt.shards.writing.writer import ShardStore
from shardckpt.storage.interface import Space
from shardckpt.storage.location import Location


@dataclass(frozen=True)
class SpreadPlaces(Places):
    """`dir` is a NodeLocal. Its fallback and `reuse_from` are shared folders, as ever."""

    @property
    def _spread(self) -> Spread:
        assert isinstance(self.dir.storage, Spread)
        return self.dir.storage

    @property
    def _cluster(self) -> Cluster:
        return self._spread.cluster

    def _below(self, location: Location) -> str:
        return self._spread.below_the_root(location.path)

    def joined(self, team: Team, workspace: Workspace) -> AbstractContextManager[None]:
        return joined(self.dir, team, workspace, is_writing=True)

    def threads_for_own_shards(self, threads: int) -> int:
        return max(2, threads - links_to_each_peer()) if self._cluster.machines.copies > 1 else threads

    def machines_for(self, place: Location, rank: int) -> Sequence[int]:
        return self._cluster.machines.for_shards_of(rank) if place.is_spread else super().machines_for(place, rank)

    def room(self, place: Location, need: Need) -> Room:
        """That of the machine which has the least to spare."""
        if not place.is_spread:
            return super().room(place, need)
        spaces = {number: Space(*found) for number, found in self._cluster.ask_all("space", "").items() if found}
        if not spaces:
            return Room(place, max(need.values(), default=0))
        number = min(spaces, key=lambda number: spaces[number].free - need[number])
        free, filesystem = spaces[number]
        machine = self._cluster.machines.all[number]
        return Room(place, need[number], Space(free, f"{filesystem} on {machine.host} (rank {machine.ranks[0]})"))

    def extend(self, claim: Claim) -> None:
        if not claim.folder.is_spread or not claim.is_adopted:
            return
        with suppress(FileExistsError):
            claim.folder.make_folder()
        for name in (claim.owner, names.INCOMPLETE):
            (claim.folder / name).touch()
        claim.folder.sync()
        claim.folder.parent.sync()

    def on_this_machine(self, folder: Location) -> Location | None:
        with suppress(FileNotFoundError):
            return self._cluster.own.at(self._below(folder)) if folder.is_spread else folder
        return None

    def other_stores(
        self, folder: Location, earlier: Sequence[Location], rank: int, read_back: bool, distrust: bool
    ) -> Sequence[ShardStore]:
        options = StoreOptions(tuple(self._below(each) for each in earlier if each.is_spread), read_back, distrust)
        others = self.machines_for(folder, rank)[1:]
        return [_PeerStore(self._cluster, number, self._below(folder), options) for number in others]

    def complete(self, folder: Location, shards: Sequence[Mapping[str, int]], indexes: Mapping[str, int]) -> None:
        if not folder.is_spread:
            return
        cluster, path = self._cluster, self._below(folder)
        by_machine: list[dict[str, int]] = [{} for _ in cluster.machines.all]
        for rank, own in enumerate(shards):
            for number in cluster.machines.for_shards_of(rank):
                by_machine[number].update(own)
        found = {
            name: data for some in cluster.ask_all("indexes", path, indexes).values() for name, data in some.items()
        }
        if lost := indexes.keys() - found.keys():
            raise OSError(errno.EIO, "An index that was written has gone", (folder / min(lost)).path)
        cluster.ask_all("complete", path, found, by_machine, each_has_it=True)


class _PeerStore:
    """The peer links and checks its own files, so an unchanged shard never travels."""

    def __init__(self, cluster: Cluster, number: int, path: str, options: StoreOptions) -> None:
        self._cluster, self._number, self._where = cluster, number, (path, options)

    def reuse(self, record: ShardRecord) -> bool:
        return bool(self._cluster.ask(self._number, "reuse", *self._where, record.fields()))

    def put(self, shard: EncodedShard) -> None:
        self._cluster.ask(self._number, "put", *self._where, shard.record.fields(), bulk=shard.data)
