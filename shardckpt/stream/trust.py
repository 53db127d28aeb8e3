"""The shards that this process wrote or verified, and so may reuse without reading them again."""

import threading
from collections import OrderedDict

from shardckpt.storage.interface import Entry
from shardckpt.storage.location import Location

_FOLDERS_REMEMBERED = 16
_folders: OrderedDict[Location, dict[str, Entry]] = OrderedDict()
_lock = threading.Lock()


def grant(folder: Location, name: str, entry: Entry) -> None:
    with _lock:
        _folders.setdefault(folder, {})[name] = entry
        _folders.move_to_end(folder)
        if len(_folders) > _FOLDERS_REMEMBERED:
            _folders.popitem(last=False)


def holds(folder: Location, name: str, entry: Entry) -> bool:
    """Whether the file is trusted, and has the size and time of change that it had then."""
    with _lock:
        return _folders.get(folder, {}).get(name) == entry


def revoke(name: str) -> None:
    """In every folder, since hard links share their damage."""
    with _lock:
        for entries in _folders.values():
            entries.pop(name, None)


def revoke_all() -> None:
    with _lock:
        _folders.clear()
