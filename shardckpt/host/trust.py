"""The shards that this process wrote or verified, and so may reuse without reading them each time."""

import threading
from collections import ChainMap, OrderedDict
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

from shardckpt.storage.interface import Entry
from shardckpt.storage.location import Location

RECHECKED_BYTES = 128 << 20  # by each save, since a disk can change a file's bytes and nothing else
_FOLDERS_REMEMBERED = 16


class Trust(NamedTuple):
    entry: Entry
    checked: int  # when its bytes were last written or read, as a number that only grows
    was_linked: bool


class TrustedFiles:
    def __init__(self) -> None:
        self._folders: OrderedDict[Location, dict[str, Trust]] = OrderedDict()
        self._clock = count(1)
        self._lock = threading.Lock()

    def grant(self, folder: Location, name: str, entry: Entry, was_linked: bool, checked: int | None = None) -> None:
        """`checked` is given where it has been linked unread."""
        with self._lock:
            self._folders.setdefault(folder, {})[name] = Trust(entry, checked or next(self._clock), was_linked)
            self._folders.move_to_end(folder)
            if len(self._folders) > _FOLDERS_REMEMBERED:
                self._folders.popitem(last=False)

    def trust_in(self, folder: Location, name: str, entry: Entry) -> Trust | None:
        """None unless the file has the size and time of change that it had then."""
        with self._lock:
            trust = self._folders.get(folder, {}).get(name)
        return trust if trust and trust.entry == entry else None

    def linked_in(self, folders: Iterable[Location]) -> dict[str, Trust]:
        """Of each shard, what the first folder that has it knows."""
        with self._lock:
            known = dict(ChainMap(*(self._folders.get(folder, {}) for folder in folders)))
        return {name: trust for name, trust in known.items() if trust.was_linked}

    def revoke(self, name: str) -> None:
        """Distrusts a shard in every folder, since hard links share their damage."""
        with self._lock:
            for entries in self._folders.values():
                entries.pop(name, None)

    def revoke_all(self) -> None:
        with self._lock:
            self._folders.clear()


class Rechecks:
    """Which trusted shards one save reads back all the same.

    What it will link shows only as it goes. So it takes those of the last save's links that have gone unchecked the
    longest, and as much again of the shards that it is the first to link.
    """

    def __init__(self, linked_before: dict[str, Trust]) -> None:
        self._due: set[str] = set()
        self._left_for_new = left = RECHECKED_BYTES
        self._lock = threading.Lock()
        for name, trust in sorted(linked_before.items(), key=lambda each: each[1].checked):
            if left > 0:
                self._due.add(name)
                left -= trust.entry.size

    def is_due(self, name: str, trust: Trust) -> bool:
        with self._lock:
            if is_among_the_first := not trust.was_linked and self._left_for_new > 0:
                self._left_for_new -= trust.entry.size
        return is_among_the_first or name in self._due
