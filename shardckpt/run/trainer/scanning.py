"""What a Trainer's process remembers of its output folder, so that a save asks little about older checkpoints."""

from collections.abc import Callable
from typing import NamedTuple

from shardckpt.run.folders import Committed, Folder
from shardckpt.run.scanning import RememberingScanner, Scanner, version_of
from shardckpt.storage.location import Location


class Contents(NamedTuple):
    """Of one `checkpoint-N`."""

    names: set[str]
    folders: list[Folder]


class OutputScanner(RememberingScanner):
    """Each save asks a `checkpoint-N` once whether a name in it has changed."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Location, tuple[object, Contents]] = {}
        self._asked: set[Location] = set()

    def folders_in(self, place: Location, listed: set[str]) -> list[Folder]:
        return Scanner.folders_in(self, place, listed)

    def contents_of(self, outer: Location, look: Callable[[Location], Contents]) -> Contents:
        version, contents = self._known.get(outer, (None, None))
        if outer not in self._asked:
            self._asked.add(outer)
            if (now := version_of(outer)) != version:
                version, contents = now, None
        if contents is None or not _is_settled(contents):
            contents = look(outer)
        self._known[outer] = version, contents
        return contents

    def forget(self, location: Location) -> None:
        """`location` is a `checkpoint-N`, or a folder in one."""
        for outer in (location, location.parent):
            self._known.pop(outer, None)
            self._asked.discard(outer)

    def leave(self, place: Location) -> None:
        self._known = {outer: each for outer, each in self._known.items() if outer in self._asked}
        self._fresh = set()

    def arrive(self, place: Location) -> None:
        self._asked = set()

    def _remember(self, folder: Folder) -> None:
        self._fresh.add(folder)
        for outer in {folder.location, folder.location.parent} & self._known.keys():
            folders = self._known[outer][1].folders
            folders[:] = [folder if each.location == folder.location else each for each in folders]


def _is_settled(contents: Contents) -> bool:
    return bool(contents.folders) and all(isinstance(f, Committed) and not f.may_change_soon for f in contents.folders)
