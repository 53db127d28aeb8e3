"""The shards that this process wrote or verified, and so may reuse without reading them again."""

import threading
from collections import OrderedDict

from shardckpt.storage.interface import Entry
from shardckpt.storage.location import Location

_FOLDERS_REMEMBERED = 16


class TrustedFiles:
    def __init__(self) -> None:
        self._folders: OrderedDict[Location, dict[str, Entry]] = OrderedDict()
        self._lock = threading.Lock()

    def grant(self, folder: Location, name: str, entry: Entry) -> None:
        with self._lock:
            self._folders.setdefault(folder, {})[name] = entry
            self._folders.move_to_end(folder)
            if len(self._folders) > _FOLDERS_REMEMBERED:
                self._folders.popitem(last=False)

    def holds(self, folder: Location, name: str, entry: Entry) -> bool:
        """Whether the file is trusted, and has the size and time of change that it had then."""
        with self._lock:
            return self._folders.get(folder, {}).get(name) == entry

    def revoke(self, name: str) -> None:
        """Distrusts a shard in every folder, since hard links share their damage."""
        with self._lock:
            for entries in self._folders.values():
                entries.pop(name, None)

    def revoke_all(self) -> None:
        with self._lock:
            self._folders.clear()
