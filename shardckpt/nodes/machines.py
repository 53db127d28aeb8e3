"""Which ranks are on one machine, and which machines get each rank's shards."""

import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial

from shardckpt.format import names
from shardckpt.nodes.census import Counted, Renamed, Tenant, count_folders, renamings
from shardckpt.ranks.messages import Message
from shardckpt.ranks.team import Team
from shardckpt.run import owners
from shardckpt.storage.location import Location

_BRANCHES = 8


class Sighting(Message):
    """What one rank sees at the path."""

    probe: str  # its own
    probes: Sequence[str]
    host: str
    root: str
    folders: Mapping[str, Counted] | None  # from one rank of each machine


class Machine(Message):
    ranks: Sequence[int]  # the first does the machine's share of what all have to do
    host: str
    root: str
    renamed: Renamed


class Machines:
    """The first rank's is number 0."""

    def __init__(self, machines: Sequence[Machine], rank: int, copies: int) -> None:
        self.all, self.copies, self._rank = machines, min(copies, len(machines)), rank
        self._numbers = {rank: number for number, machine in enumerate(machines) for rank in machine.ranks}
        self.own = self._numbers[rank]

    def for_shards_of(self, rank: int) -> list[int]:
        """Its own, and the next ones."""
        return [(self._numbers[rank] + further) % len(self.all) for further in range(self.copies)]

    def partner_on(self, number: int) -> int:
        """The rank that serves this one there."""
        ranks = self.all[number].ranks
        return ranks[self._position % len(ranks)]

    @cached_property
    def _position(self) -> int:
        return self.all[self.own].ranks.index(self._rank)

    @property
    def ranks_below(self) -> list[int]:
        """The machines form a tree, so that none has to ask all others."""
        first = self.own * _BRANCHES + 1
        return [machine.ranks[0] for machine in self.all[first : first + _BRANCHES]]


def find_machines(team: Team, root: Location, is_writing: bool, tenant: Tenant | None) -> Sequence[Machine]:
    """Each rank leaves a file in the folder, and looks whose others are there."""
    if is_writing:
        root.make_folders()
    with _probe_in(root, is_needed=team.size > 1, is_writing=is_writing) as probe:
        ranks = team.exchange(probe, list)
        probes = set(filter(names.parse_probe, _names_in(root)))
        is_first = not probes.intersection(ranks[: team.rank])
        if is_first and is_writing:
            _clear_away_dead(root, probes.difference(ranks))
        folders = count_folders(root) if is_first else None
        sighting = Sighting(probe, sorted(probes), socket.gethostname(), root.path, folders)
        return team.exchange(sighting, partial(_machines_among, tenant))


def _names_in(root: Location) -> set[str]:
    with suppress(NotADirectoryError):  # which the first rank explains
        return root.names()
    return set()


@contextmanager
def _probe_in(root: Location, is_needed: bool, is_writing: bool) -> Iterator[str]:
    """A reader that cannot leave one passes for a machine by itself, which does no harm."""
    owner = owners.new_owner()
    probe = root / f"{names.PROBE_PREFIX}{owner}"
    try:
        with suppress(*(() if is_writing else (OSError,))):
            if is_needed:
                probe.touch()
        yield probe.name
    finally:
        owners.at_work.discard(owner)
        with suppress(OSError):
            if is_needed:
                probe.remove()


def _clear_away_dead(root: Location, probes: set[str]) -> None:
    for name in probes:
        if (entry := (root / name).stat()) and owners.are_gone([name.removeprefix(names.PROBE_PREFIX)], entry.modified):
            with suppress(PermissionError):
                (root / name).remove()


def _machines_among(tenant: Tenant | None, sightings: list[Sighting]) -> list[Machine]:
    """On a network mount, one rank may see another's file and not the other way round. Either is enough."""
    rank_of = {each.probe: rank for rank, each in enumerate(sightings)}
    groups: list[set[int]] = []
    for rank, each in enumerate(sightings):
        seen = {rank, *(rank_of[probe] for probe in each.probes if probe in rank_of)}
        touching = [group for group in groups if group & seen]
        groups = [group for group in groups if not group & seen]
        groups.append(seen.union(*touching))
    by_machine = sorted(map(sorted, groups))
    firsts = [sightings[ranks[0]] for ranks in by_machine]
    renamed = renamings([first.folders or {} for first in firsts], tenant)
    return [
        Machine(ranks, first.host, first.root, shown)
        for ranks, first, shown in zip(by_machine, firsts, renamed, strict=True)
    ]
