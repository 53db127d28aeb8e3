"""Keeps every rank's values of a DTensor whose copies differ, once the sample has shown that some do.

The lowest holder of a part gives the shared tensor, which suits any split. A rank with other values adds its own.
"""

from collections.abc import Iterable, Iterator, Sequence

from shardckpt.format.boxes import whole
from shardckpt.format.digests import digest
from shardckpt.format.envelope import pack, unpack
from shardckpt.format.manifest import UNEQUAL_NAMES
from shardckpt.format.values import Path, Tree, leaves, replaced
from shardckpt.host.tensors import Held, Sharing
from shardckpt.ranks.messages import Message
from shardckpt.ranks.team import Team
from shardckpt.saving.description import RankState
from shardckpt.state import fingerprint
from shardckpt.state.frameworks import dtensor, questions
from shardckpt.text import shown

_Places = dict[Held, list[Path]]  # a tied tensor has several


class PartDigests(Message):
    packed: bytes  # (name, a key for each place of this part, digest) of each DTensor


class Differences(Message):
    names: tuple[str, ...]  # of a few of the tensors
    lists: tuple[tuple[int, ...], ...]  # each has positions in a report, and serves all ranks that sent that one
    list_of: tuple[int, ...]  # by rank


def with_own_copies(state: RankState, team: Team) -> tuple[RankState, tuple[str, ...]]:
    """Compares all copies in full, and also returns the names of a few that differ. All ranks call it."""
    places = _shared_dtensors(state.tree)
    differences = team.exchange(PartDigests(pack(list(_entries(places)))), _compare)
    tensors = list(places)
    withdrawn: dict[Path, Tree] = {}
    own = dict(state.own_values)
    for position in differences.lists[differences.list_of[team.rank]]:
        paths = places[held := tensors[position]]
        withdrawn |= dict.fromkeys(paths, Held(held.form._replace(boxes=()), ()))
        own |= dict.fromkeys(paths, _own_copy(held))
    return state._replace(tree=replaced(state.tree, withdrawn), own_values=own), differences.names


def _shared_dtensors(tree: Tree) -> _Places:
    places: _Places = {}
    for path, leaf in leaves(tree):
        if type(leaf) is Held and leaf.data and questions.is_facade(leaf.wrapper):
            if dtensor.may_have_copies(leaf.wrapper):
                places.setdefault(leaf, []).append(path)
    return places


def _entries(places: _Places) -> Iterator[tuple[str, list[bytes], bytes]]:
    for held, paths in places.items():
        keys = [digest(repr((path, held.form.boxes)).encode()) for path in paths]
        yield shown(paths[0]), keys, fingerprint.local_digest(held)


def _compare(reports: list[PartDigests]) -> Differences:
    numbers = {packed: at for at, packed in enumerate(dict.fromkeys(report.packed for report in reports))}
    distinct = [unpack(packed) for packed in numbers]  # from the lowest rank up
    tied = _ties(keys for entries in distinct for _, keys, _ in entries)
    shared: dict[bytes, bytes] = {}
    names: set[str] = set()
    lists = []
    for entries in distinct:
        differing = []
        for position, (name, keys, found) in enumerate(entries):
            if found != shared.setdefault(tied.get(keys[0], keys[0]), found):
                differing.append(position)
                names.add(name)
        lists.append(tuple(differing))
    list_of = tuple(numbers[report.packed] for report in reports)
    return Differences(tuple(sorted(names)[:UNEQUAL_NAMES]), tuple(lists), list_of)


def _ties(keys_by_tensor: Iterable[Sequence[bytes]]) -> dict[bytes, bytes]:
    """One key for all places that are tied on any rank, since they get one shared tensor."""
    families: dict[bytes, set[bytes]] = {}
    for keys in keys_by_tensor:
        if len(keys) > 1:
            family = set(keys).union(*(families.get(key, ()) for key in keys))
            families |= dict.fromkeys(family, family)
    return {key: min(family) for key, family in families.items()}


def _own_copy(held: Held) -> Tree:
    local = dtensor.local_elements(held.wrapper).detach()
    shape = tuple(local.shape)
    part = Held(held.form._replace(shape=shape, boxes=(whole(shape),), sharing=Sharing.PER_RANK), (local,))
    part.wrapper = held.wrapper
    return {"seat": dtensor.seat_of(held.wrapper), "part": part}
