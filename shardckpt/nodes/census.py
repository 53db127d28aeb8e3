"""Which of the machines' folders make up one checkpoint.

Machines come back from other jobs with what those have left. So one name can stand for different checkpoints, and
some may be another run's. The first kind are shown under other names, and the second are hidden.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from shardckpt.format import names
from shardckpt.ranks.messages import Message
from shardckpt.run.folders import Committed
from shardckpt.run.glance import glance
from shardckpt.storage.location import Location

Renamed = Mapping[str, str]  # how one machine's folders are shown, where not by their own names
HIDDEN = ""


class Tenant(NamedTuple):
    """The run that uses a path as its local tier. Others may have used the same path."""

    run: str
    home: str  # its durable folder


class Counted(Message):
    """One folder on one machine. Without a valid manifest, it has no digest."""

    digest: bytes = b""
    created: float = 0.0
    run: str = ""
    home: str | None = None
    is_debris: bool = False


def count_folders(root: Location) -> dict[str, Counted]:
    found = {}
    with suppress(NotADirectoryError):
        for name in filter(names.parse_folder, root.names()):
            if isinstance(folder := glance(root / name), Committed):
                summary = folder.summary
                found[name] = Counted(summary.digest, summary.created or 0.0, summary.run, summary.home)
            else:
                found[name] = Counted(is_debris=folder.is_debris)
    return found


def renamings(by_machine: Sequence[Mapping[str, Counted]], tenant: Tenant | None) -> list[Renamed]:
    renamed: list[dict[str, str]] = [{} for _ in by_machine]
    taken = {name for folders in by_machine for name in folders}
    for name in sorted(taken):
        found = {machine: folders[name] for machine, folders in enumerate(by_machine) if name in folders}
        shown = _names_by_digest(name, list(found.values()), tenant, taken)
        for machine, folder in found.items():
            if shown[folder.digest] != name:
                renamed[machine][name] = shown[folder.digest]
    return list(renamed)


def _names_by_digest(name: str, found: list[Counted], tenant: Tenant | None, taken: set[str]) -> dict[bytes, str]:
    """The newest keeps the name. Folders without a manifest go with it, since their shards may be of use."""
    committed = sorted((each for each in found if each.digest), key=lambda each: -each.created)
    own = list(dict.fromkeys(each.digest for each in committed if tenant in (None, (each.run, each.home))))
    shown = dict.fromkeys((each.digest for each in committed), HIDDEN)
    shown |= {digest: _unused_name(name, taken) if position else name for position, digest in enumerate(own)}
    may_be_ours = own or tenant is None or all(each.is_debris for each in found)
    return {**shown, b"": name if may_be_ours else HIDDEN}


def _unused_name(name: str, taken: set[str]) -> str:
    stem = "-".join(name.split("-")[:2])
    candidates = (f"{stem}-{repeat}" for repeat in count(2))
    unused = next(each for each in candidates if each not in taken)
    taken.add(unused)
    return unused
