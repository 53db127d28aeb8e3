"""One folder of a run: a committed checkpoint, a damaged one, or the debris of an unfinished save."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from shardckpt.errors import DamagedError
from shardckpt.format import names
from shardckpt.format.manifest import Manifest
from shardckpt.storage.interface import Entry
from shardckpt.storage.location import Location
from shardckpt.stream.reader import size_problem
from shardckpt.stream.stored import OpenCheckpoint, read_metadata
from shardckpt.stream.workspace import Workspace


@dataclass(frozen=True)
class Checkpoint:
    """One folder of a run. `status` is "committed", "damaged" or "incomplete"; only `verify` reads the data."""

    path: Path | str
    step: int | None
    status: str
    size: int
    pins: tuple[str, ...]
    problem: str | None
    sequence: int | None = None
    created: datetime | None = None
    ranks: int | None = None
    partial: str | None = None


@dataclass(frozen=True, eq=False)
class Folder:
    location: Location
    entries: dict[str, Entry]
    problem: str | None = None

    @property
    def is_marked(self) -> bool:
        return names.INCOMPLETE in self.entries

    @property
    def is_debris(self) -> bool:
        return not isinstance(self, Committed) and self.problem is None

    @property
    def pins(self) -> tuple[str, ...]:
        return tuple(sorted(name.removeprefix(names.PIN_PREFIX) for name in self.entries if names.is_pin(name)))

    @property
    def step(self) -> int | None:
        parsed = names.parse_folder(self.location.name)
        return parsed.step if parsed else None

    def describe(self) -> Checkpoint:
        status = "damaged" if self.problem else "incomplete"
        size = sum(entry.size for entry in self.entries.values() if not entry.is_folder)
        return Checkpoint(self.location.public, self.step, status, size, self.pins, self.problem)


class Committed(Folder):
    """A folder with a valid manifest. Its `problem` is damage that is known without reading the data."""

    manifest: Manifest
    manifest_bytes: bytes

    def __init__(self, location: Location, entries: dict[str, Entry], data: bytes) -> None:
        manifest = Manifest.parse(data, location / names.MANIFEST)
        sizes = (size_problem(location / name, entries.get(name), size) for name, size in manifest.files.items())
        noted = (
            f"{location} failed a check earlier; `shardckpt verify` tells why." if names.DAMAGED in entries else None
        )
        super().__init__(location, entries, next(filter(None, sizes), noted))
        vars(self).update(manifest=manifest, manifest_bytes=data)

    @property
    def step(self) -> int | None:
        return self.manifest.step

    def open(self, workspace: Workspace) -> OpenCheckpoint:
        return OpenCheckpoint(self.location, self.manifest, workspace)

    def is_still_there(self) -> bool:
        now = examine(self.location)
        return isinstance(now, Committed) and now.manifest_bytes == self.manifest_bytes

    def note_damage(self, damaged: bool) -> None:
        """Leaves or removes a note for retention in other processes, where the folder can be written to."""
        with suppress(OSError):
            if damaged:
                (self.location / names.DAMAGED).touch()
            elif names.DAMAGED in self.entries:
                (self.location / names.DAMAGED).remove()

    def describe(self) -> Checkpoint:
        manifest = self.manifest
        return Checkpoint(
            path=self.location.public,
            step=self.step,
            status="damaged" if self.problem else "committed",
            size=sum(manifest.files.values()) + len(self.manifest_bytes),
            pins=self.pins,
            problem=self.problem,
            sequence=manifest.sequence,
            created=datetime.fromtimestamp(manifest.created, timezone.utc),
            ranks=len(manifest.indexes),
            partial=manifest.partial,
        )


def examine(location: Location) -> Folder:
    """Looks twice before it reports damage: the first look may have fallen into a commit or a deletion."""
    folder = _look(location)
    return _look(location) if folder.problem else folder


def _look(location: Location) -> Folder:
    entries = location.list()
    file = location / names.MANIFEST
    problem = f"{file} is missing."
    if names.MANIFEST in entries and not entries[names.MANIFEST].is_folder:
        try:
            return Committed(location, entries, read_metadata(file, entries[names.MANIFEST].size))
        except DamagedError as error:
            problem = str(error)
        except FileNotFoundError:
            pass
    is_debris = names.INCOMPLETE in entries or all(map(names.parse_owner, entries))
    return Folder(location, entries, None if is_debris else problem)


def is_checkpoint_folder(location: Location, entries: dict[str, Entry]) -> bool:
    if names.MANIFEST in entries and not any(map(names.parse_folder, entries)):
        if names.parse_folder(location.name) or (location / names.MANIFEST).read(7) == b"SHRDCKP":
            return True
    return any(map(names.is_content, entries)) or (
        names.INCOMPLETE in entries and bool(names.parse_folder(location.name))
    )
