"""The first rank finds out which values are the same on all ranks, and which are each rank's own."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from shardckpt.errors import RankError
from shardckpt.format.boxes import Box
from shardckpt.format.envelope import unpack
from shardckpt.format.values import Path
from shardckpt.ranks.messages import Message
from shardckpt.state import fingerprint
from shardckpt.text import shown, some_of

# Whether an object is taken apart. A digest of its units' paths stands for: if the other ranks have the same units.
Division = bool | bytes


class Digests(Message):
    """What one rank's values look like. A path travels as its repr."""

    replicas: bytes  # packed (path, name, digest) of tensors that must be equal on all ranks, at their first save
    samples: bytes  # packed ((path, turn), digest) of a sample of those that were equal at the last save
    suspects: bytes  # packed (path, digest) of those that were not, or are marked per_rank
    values: bytes  # packed ((path, aspect), digest) of subtrees that may differ
    copies: bytes  # packed ((name, part), digest) of a sample of the DTensors' parts that other ranks may hold too
    wrapped: bytes  # packed paths of DTensors whose local part is a subclass
    dtensor_names: bytes  # a digest, which tells pipeline stages from replicas
    names_in_objects: tuple[bytes, ...]  # one like it for each ordinary object that has DTensors
    by_position: tuple[Path, ...]  # where an optimizer's state_dict() has DTensors that only some ranks have
    objects: bytes  # packed (path, division) of each state_dict() of no known form
    base: tuple[tuple[str, tuple[tuple[Box, int], ...]], ...]  # its shares of each left-out tensor's digest


class Agreement(Message):
    differing: tuple[str, ...] = ()  # the paths of the subtrees that are stored per rank
    drifted: tuple[str, ...] = ()  # the paths of replicas that are no longer equal, and so are stored per rank too
    base: tuple[tuple[str, int], ...] = ()  # the digest of each tensor that trainable_only leaves out
    wrapped_on_some: tuple[str, ...] = ()  # the paths of DTensors whose local part is a subclass on only some ranks
    by_position: tuple[Path, ...] = ()  # optimizer state that is stored per rank, since its keys collide between stages


def agree(reports: list[Digests]) -> Agreement:
    differing = tuple(dict.fromkeys(path for path, _ in _differing(report.values for report in reports)))
    drifted = _differing(report.suspects for report in reports)
    replicas = {entry for blob in {report.replicas for report in reports} for entry in unpack(blob)}
    counts, excused = Counter(entry[:2] for entry in replicas), set(drifted)
    if unequal := sorted(name for (path, name), count in counts.items() if count > 1 and path not in excused):
        raise RankError(
            f"These should be the same on all ranks, and are not: {some_of(unequal)}. One rank's copy would lose "
            "the others. Declare them with shardckpt.sharded() or shardckpt.per_rank(), or keep the ranks in step."
        )
    sums: dict[str, list[tuple[Box, int]]] = {}
    for report in reports:
        for path, shares in report.base:
            sums.setdefault(path, []).extend(shares)
    base = tuple((path, fingerprint.combined(shares)) for path, shares in sums.items())
    wrapped = [set(unpack(blob)) for blob in {report.wrapped for report in reports}]
    wrapped_on_some = tuple(sorted(set.union(*wrapped) - set.intersection(*wrapped)))
    by_position = {place for report in reports for place in report.by_position} if _are_stages(reports) else set()
    return Agreement(differing, drifted, base, wrapped_on_some, tuple(sorted(by_position, key=repr)))


def _are_stages(reports: list[Digests]) -> bool:
    """Replicas may differ in that some have more objects than others, as when only the first keeps a moving average."""
    objects = {frozenset(report.names_in_objects) for report in reports}
    return len({report.dtensor_names for report in reports}) > 1 or frozenset().union(*objects) not in objects


def divided_otherwise(reports: list[Digests]) -> dict[str, bool]:
    """Whether each object is to be taken apart. Empty where every rank has done so already."""
    found: dict[str, set[Division]] = {}
    for blob in {report.objects for report in reports}:
        for path, division in unpack(blob):
            found.setdefault(path, set()).add(division)
    divided = {path: True in each or (len(each) == 1 and all(each)) for path, each in found.items()}
    return divided if any(bool(one) != divided[path] for path, each in found.items() for one in each) else {}


def unequal_copies(reports: list[Digests], agreement: Agreement) -> tuple[str, ...]:
    """The names of shared DTensors for one part of which two ranks have different values."""
    apart = tuple(f"{shown(place)}." for place in agreement.by_position)
    names = dict.fromkeys(name for name, _ in _differing(report.copies for report in reports))
    return tuple(name for name in names if not name.startswith(apart))


def samples_differ(reports: list[Digests]) -> bool:
    return bool(_differing(report.samples for report in reports))


def _differing(blobs: Iterable[bytes]) -> tuple[Any, ...]:
    """The keys that have more than one digest."""
    distinct = set(blobs)
    if len(distinct) == 1:
        return ()
    entries = {entry for blob in distinct for entry in unpack(blob)}
    return tuple(sorted(key for key, count in Counter(key for key, _ in entries).items() if count > 1))
