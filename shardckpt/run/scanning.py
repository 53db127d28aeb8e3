"""Looks at the folders in one place: all of them for a reader, and only what is new for a process that keeps saving."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from shardckpt.format import names
from shardckpt.run.folders import Committed, Folder, examine, sound_among
from shardckpt.storage.location import Location

RESCANS = 20
_PLACES_REMEMBERED = 16


class Scanner:
    """Reads every manifest. A trainer may commit one checkpoint and delete another meanwhile, so it looks again."""

    def folders_in(self, place: Location, listed: set[str]) -> list[Folder]:
        found: dict[str, Folder] = {}
        for _ in range(RESCANS):
            settled = {
                name: folder for name, folder in found.items() if isinstance(folder, Committed) and name in listed
            }
            news = _examined(place, listed - settled.keys())
            is_calm = news.keys() == found.keys() - settled.keys()
            found, is_all_committed = settled | news, all(isinstance(each, Committed) for each in news.values())
            if is_all_committed:
                break
            before, listed = listed, place.names()
            if is_calm and listed == before and not any(isinstance(each, Committed) for each in news.values()):
                break
        return [found[name] for name in sorted(found)]

    def look_afresh(self, folders: Iterable[Folder]) -> dict[Folder, Folder]:
        """Those that were only remembered, each with what it is now."""
        return {}


@dataclass
class _Place:
    folders: dict[str, Committed] = field(default_factory=dict)
    version: object = None  # of the place itself, when this process last left it


class RememberingScanner(Scanner):
    """Trusts what it has seen of sound checkpoints. Pins, notes and files can change, so deleting looks afresh."""

    def __init__(self) -> None:
        self._places: OrderedDict[Location, _Place] = OrderedDict()
        self._fresh: set[Folder] = set()
        self._passed_over: Location | None = None

    @contextmanager
    def passing_over(self, folder: Location) -> Iterator[None]:
        """For the folder that this process is writing, and so need not look at."""
        self._passed_over = folder
        try:
            yield
        finally:
            self._passed_over = None

    def folders_in(self, place: Location, listed: set[str]) -> list[Folder]:
        if self._passed_over and self._passed_over.parent == place:
            listed = listed - {self._passed_over.name}
        known = self._place(place).folders
        for name in known.keys() - listed:
            del known[name]
        old, news = list(known.values()), list(_examined(place, listed - known.keys()).values())
        self._fresh = {folder for folder in self._fresh if folder.location.parent != place}
        for folder in news:
            self._remember(folder)
        return [*old, *news]

    def look_afresh(self, folders: Iterable[Folder]) -> dict[Folder, Folder]:
        by_place: dict[Location, dict[str, Folder]] = {}
        for folder in folders:
            if folder not in self._fresh:
                by_place.setdefault(folder.location.parent, {})[folder.location.name] = folder
        now = {}
        for place, stale in by_place.items():
            sound = sound_among(place, stale)
            for name, folder in stale.items():
                now[folder] = sound.get(name) or examine(folder.location)
                self._remember(now[folder])
        return now

    def note_changed(self, folders: Iterable[Folder]) -> None:
        """So that `look_afresh` examines them again, even where this save has done so already."""
        self._fresh.difference_update(folders)

    def forget(self, location: Location) -> None:
        if place := self._places.get(location.parent):
            place.folders.pop(location.name, None)

    def arrive(self, place: Location) -> None:
        """Where somebody else has added or removed a name since `leave`, a known name may hold another checkpoint."""
        known = self._place(place)
        if known.folders and _version_of(place) != known.version:
            for name, folder in list(known.folders.items()):
                if (folder.location / names.MANIFEST).stat() != folder.entries[names.MANIFEST]:
                    del known.folders[name]

    def leave(self, place: Location) -> None:
        self._fresh = set()
        with suppress(OSError):
            self._place(place).version = _version_of(place)

    def _place(self, location: Location) -> _Place:
        place = self._places.setdefault(location, _Place())
        self._places.move_to_end(location)
        if len(self._places) > _PLACES_REMEMBERED:
            self._places.popitem(last=False)
        return place

    def _remember(self, folder: Folder) -> None:
        self._fresh.add(folder)
        self.forget(folder.location)
        if isinstance(folder, Committed) and not (folder.problem or folder.is_marked):
            self._place(folder.location.parent).folders[folder.location.name] = folder


def _version_of(place: Location) -> object:
    """A folder in a bucket has none, and asking would cost a listing."""
    entry = None if place.is_in_a_bucket else place.stat()
    return entry.version if entry else None


def _examined(place: Location, listed: Iterable[str]) -> dict[str, Folder]:
    folders = sorted(filter(names.parse_folder, listed))
    found, sound = {}, sound_among(place, folders)
    for name in folders:
        with suppress(NotADirectoryError):
            found[name] = sound.get(name) or examine(place / name)
    return found
