"""Looks at the folders in one place: all of them for a reader, and only what is new for a process that keeps saving."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from shardckpt.errors import DamagedError
from shardckpt.format import names
from shardckpt.host.fan_out import fan_out
from shardckpt.run.folders import Committed, Folder, examine, sound_among
from shardckpt.run.glance import Glanced, glance
from shardckpt.storage.location import Location

RESCANS = 20
_PLACES_REMEMBERED = 16


class Scanner:
    """Reads every manifest. A trainer may commit one checkpoint and delete another meanwhile, so it looks again.

    Only `closely` does it also ask for the size of every file.
    """

    def __init__(self, closely: bool = True) -> None:
        self.look = examine if closely else glance

    def folders_in(self, place: Location, listed: set[str]) -> list[Folder]:
        found: dict[str, Folder] = {}
        for _ in range(RESCANS):
            settled = {
                name: folder for name, folder in found.items() if isinstance(folder, Committed) and name in listed
            }
            news = self._examined(place, listed - settled.keys())
            is_calm = news.keys() == found.keys() - settled.keys()
            found = settled | news
            if all(isinstance(each, Committed) for each in news.values()):
                break
            before, listed = listed, place.names()
            if is_calm and listed == before and not any(isinstance(each, Committed) for each in news.values()):
                break
        return [found[name] for name in sorted(found)]

    def _examined(self, place: Location, listed: Iterable[str]) -> dict[str, Folder]:
        folders = sorted(filter(names.parse_folder, listed))
        sound = sound_among(place, folders)

        def look(name: str) -> Folder | None:
            with suppress(NotADirectoryError):
                return self.look(place / name)
            return None

        others = [name for name in folders if name not in sound]
        found = {**sound, **dict(zip(others, fan_out(place, look, others), strict=True))}
        return {name: folder for name in folders if (folder := found[name])}

    def look_afresh(self, folders: Iterable[Folder], closely: bool) -> dict[Folder, Folder]:
        """Those that were only remembered, each with what it is now."""
        return {}


@dataclass
class _Place:
    folders: dict[str, Committed] = field(default_factory=dict)
    version: object = None  # of the place itself, when this process last left it


class RememberingScanner(Scanner):
    """Trusts what it has seen of sound checkpoints. Pins, notes and files can change, so deleting looks afresh."""

    def __init__(self) -> None:
        super().__init__(closely=False)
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
        for name in [name for name, folder in known.items() if name not in listed or folder.may_change_soon]:
            del known[name]
        old = list(known.values())
        news = list(self._examined(place, listed - known.keys()).values())
        self._fresh = {folder for folder in self._fresh if folder.location.parent != place}
        for folder in news:
            self._remember(folder)
        return [*old, *news]

    def look_afresh(self, folders: Iterable[Folder], closely: bool) -> dict[Folder, Folder]:
        by_place: dict[Location, dict[str, Folder]] = {}
        for folder in folders:
            if folder not in self._fresh or (closely and isinstance(folder, Glanced)):
                by_place.setdefault(folder.location.parent, {})[folder.location.name] = folder
        now = {}
        for place, stale in by_place.items():
            sound = sound_among(place, stale)
            for name, folder in stale.items():
                is_brief = isinstance(folder, Committed) and folder.summary.ranks and not closely
                now[folder] = sound.get(name) or (
                    glance(folder.location, with_notes=True) if is_brief else folder.afresh()
                )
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
        if known.folders and version_of(place) != known.version:
            for name, folder in list(known.folders.items()):
                try:
                    folder.manifest_bytes()
                except DamagedError:
                    del known.folders[name]

    def leave(self, place: Location) -> None:
        self._fresh = set()
        with suppress(OSError):
            self._place(place).version = version_of(place)

    def _place(self, location: Location) -> _Place:
        place = self._places.setdefault(location, _Place())
        self._places.move_to_end(location)
        if len(self._places) > _PLACES_REMEMBERED:
            self._places.popitem(last=False)
        return place

    def _remember(self, folder: Folder) -> None:
        self._fresh.add(folder)
        self.forget(folder.location)
        if isinstance(folder, Committed) and not folder.may_change_soon:
            self._place(folder.location.parent).folders[folder.location.name] = folder


def version_of(place: Location) -> object:
    """A folder in a bucket has none, and asking would cost a listing. Neither has one on several machines."""
    entry = None if place.is_in_a_bucket or place.is_spread else place.stat()
    return entry.version if entry else None
