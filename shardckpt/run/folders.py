"""One folder of a run: a committed checkpoint, a damaged one, or the debris of an unfinished save."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path

from shardckpt.checkpoint.opened import OpenCheckpoint, read_metadata
from shardckpt.errors import DamagedError, UnsupportedError
from shardckpt.format import limits, names
from shardckpt.format.digests import digest
from shardckpt.format.manifest import Manifest, Metrics, Summary, summarize
from shardckpt.host.fan_out import fan_out
from shardckpt.host.workers import ProgressCallback
from shardckpt.host.workspace import Workspace
from shardckpt.run import later_metrics, owners
from shardckpt.run.parts import Parts, parts_in
from shardckpt.shards.reading.reader import size_problem
from shardckpt.storage.interface import Entry, File
from shardckpt.storage.location import Location

_FIRST_READ_BYTES, _FIRST_REQUEST_BYTES = 64 << 10, 1 << 20
PARTS_ADVICE = "Use NodeLocal(path) in a job that has those machines, or pour their folders together."

StockCheck = Callable[[Location, ProgressCallback | None], dict[str, tuple[str, ...]]]  # gives the tensors by problem


@dataclass(frozen=True)
class Checkpoint:
    """One folder of a run. `status` is "committed", "damaged", "incomplete", "needs upgrade", "part" or "stock"."""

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
    metrics: Metrics = field(default_factory=dict, hash=False)
    nan: bool = False
    unequal: tuple[str, ...] = ()
    part: str | None = None  # as in "part 1 of 3", where the folders of some machines are not here


class Folder:
    """`problem` is damage that is known without reading the data."""

    def __init__(
        self,
        location: Location,
        entries: dict[str, Entry],
        problem: str | None = None,
        needs_upgrade: str | None = None,
    ) -> None:
        self.location, self.entries, self.problem, self.needs_upgrade = location, entries, problem, needs_upgrade
        self.place = location.parent  # the run's own folder, or its fallback
        self.last_change = max((entry.modified for entry in entries.values()), default=0.0)
        self.is_marked = names.INCOMPLETE in entries
        self.is_debris = not (isinstance(self, Committed) or problem or needs_upgrade)
        self.pins = tuple(sorted(name.removeprefix(names.PIN_PREFIX) for name in entries if names.is_pin(name)))
        self.metrics: Metrics = {}
        self.parts = Parts()
        parsed = names.parse_folder(location.name)
        self.step = parsed.step if parsed else None

    def afresh(self) -> "Folder":
        return examine(self.location)

    def describe(self) -> Checkpoint:
        status = "needs upgrade" if self.needs_upgrade else "damaged" if self.problem else "incomplete"
        size = sum(entry.size for entry in self.entries.values() if not entry.is_folder)
        return Checkpoint(self.location.public, self.step, status, size, self.pins, self.problem or self.needs_upgrade)


class Committed(Folder):
    """A folder with a valid manifest, of which it keeps only a summary. Its `entries` leave out shards and indexes."""

    def __init__(self, location: Location, entries: dict[str, Entry], data: bytes, has_sizes: bool = True) -> None:
        summary, files = summarize(data, location / names.MANIFEST)
        parts = parts_in(location, entries, files)
        unjudged = parts.elsewhere if has_sizes else {*parts.elsewhere, *entries}
        damage = _first_size_problem(location, entries, files, unjudged) or noted_damage(location, entries)
        super().__init__(location, entries, damage, summary.needs_upgrade)
        self.entries = {name: entry for name, entry in entries.items() if name not in files}
        # A kill, a sync in mid-save or a writer that may not delete leaves the mark, and nobody to withdraw this.
        if self.is_marked and (names.COMMITTED in entries or owners.are_gone(self.entries, self.last_change)):
            self.is_marked = False
        self.summary: Summary = summary
        self.step, self.sequence = summary.step, summary.sequence
        later, problem = later_metrics.read_all(location, self.entries)
        self.metrics = {**summary.metrics, **later} if later else summary.metrics
        self.parts = parts
        self.problem = self.problem or problem or parts.problem
        self.may_change_soon = bool(self.problem or self.is_marked)  # as far as it has been looked at

    @property
    def is_settled(self) -> bool:
        """Whether others may go in its favour. A marked one may still be withdrawn, and a part needs other machines."""
        return not (self.is_marked or self.parts.lacking)

    def require_all_parts(self) -> None:
        if self.parts.lacking:
            raise DamagedError(f"{self.parts.lacking} {PARTS_ADVICE}")

    def manifest_bytes(self) -> bytes:
        with suppress(FileNotFoundError, UnsupportedError):
            if digest(data := read_manifest(self.location)) == self.summary.digest:
                return data
        raise DamagedError(f"{self.location / names.MANIFEST} has changed or gone since it was listed.")

    def manifest(self) -> Manifest:
        return Manifest.parse(self.manifest_bytes(), self.location / names.MANIFEST)

    def files(self) -> dict[str, int]:
        """Their sizes. Checkpoints that have a name in common may share that file."""
        return self.manifest().files

    def open(self, workspace: Workspace) -> OpenCheckpoint:
        return OpenCheckpoint(self.location, self.manifest(), workspace)

    def is_same_as(self, other: Folder) -> bool:
        return isinstance(other, Committed) and other.summary.digest == self.summary.digest

    def is_still_there(self) -> bool:
        return self.is_same_as(self.afresh())

    def make_durable(self) -> None:
        """A writer that left its mark may have been killed between writing the manifest and syncing it."""
        if names.INCOMPLETE in self.entries and names.COMMITTED not in self.entries:
            (self.location / names.MANIFEST).sync()
            self.location.sync()

    def note_damage(self, damaged: bool) -> None:
        """Leaves or removes a note for retention in other processes, where the folder can be written to."""
        with suppress(OSError):
            if damaged:
                (self.location / names.DAMAGED).touch()
            elif names.DAMAGED in self.entries:
                (self.location / names.DAMAGED).remove()

    def describe(self) -> Checkpoint:
        summary = self.summary
        if summary.created is None:
            return replace(super().describe(), sequence=self.sequence)
        return Checkpoint(
            path=self.location.public,
            step=self.step,
            status="damaged" if self.problem else "part" if self.parts.lacking else "committed",
            size=summary.size,
            pins=self.pins,
            problem=self.problem or self.parts.lacking,
            sequence=self.sequence,
            created=datetime.fromtimestamp(summary.created, timezone.utc),
            ranks=summary.ranks,
            partial=summary.partial,
            metrics=dict(self.metrics),
            nan=summary.nan,
            unequal=summary.unequal,
            part=self.parts.at_hand,
        )


def _first_size_problem(
    location: Location, entries: Mapping[str, Entry], sizes: Mapping[str, int], unjudged: Collection[str]
) -> str | None:
    for name, size in sizes.items():
        if name not in unjudged:
            entry = entries.get(name)
            if entry is None or entry.is_folder or entry.size != size:
                return size_problem(location / name, entry, size)
    return None


def path_below(place: Location, folder: Location) -> str:
    """What follows `place` in the folder's path. Ranks tell each other this, as their mount points may differ."""
    return folder.path.removeprefix(place.path).lstrip("/\\")


def noted_damage(location: Location, entries: Collection[str]) -> str | None:
    return f"{location} failed a check earlier; `shardckpt verify` tells why." if names.DAMAGED in entries else None


def examine(location: Location) -> Folder:
    """Looks twice before it reports damage: the first look may have fallen into a commit or a deletion."""
    folder = _look(location, entries_of(location))
    return _look(location, entries_of(location)) if folder.problem else folder


def entries_of(location: Location) -> dict[str, Entry]:
    """Like `list`, which asks a mount for one size after another."""
    if not location.is_mounted:
        return location.list()
    listed = list(location.names())
    found = fan_out(location, lambda name: (location / name).stat(), listed)
    return {name: entry for name, entry in zip(listed, found, strict=True) if entry}


def read_manifest(folder: Location) -> bytes:
    """Without asking for its size first."""

    def read(file: File) -> bytes:
        view = memoryview(bytearray(_FIRST_REQUEST_BYTES if folder.is_remote else _FIRST_READ_BYTES))
        while (size := file.read_into(view, 0)) == len(view) <= limits.METADATA_STORED_BYTES:
            view = memoryview(bytearray(min(16 * size, limits.METADATA_STORED_BYTES + 1)))
        limits.enforce(f"The size of {folder / names.MANIFEST} in bytes", size, limits.METADATA_STORED_BYTES)
        return bytes(view[:size])

    return (folder / names.MANIFEST).reading(read)


def sound_among(place: Location, folders: Iterable[str]) -> dict[str, Committed]:
    """Those that one listing of a bucket shows to be sound checkpoints. The others are left to `examine`."""
    listed = place.list_several(folders)
    found = zip(listed, fan_out(place, lambda name: _look(place / name, listed[name]), listed), strict=True)
    return {name: folder for name, folder in found if isinstance(folder, Committed) and not folder.problem}


def _look(location: Location, entries: dict[str, Entry]) -> Folder:
    if not entries and location.is_link and not location.stat():
        return Folder(location, entries, f"{location} is a link that leads nowhere. Is its disk mounted?")
    file = location / names.MANIFEST
    problem = f"{file} is missing."
    if names.MANIFEST in entries and not entries[names.MANIFEST].is_folder:
        try:
            return Committed(location, entries, read_metadata(file, entries[names.MANIFEST].size))
        except DamagedError as error:
            if location.is_in_a_bucket:  # where no crash leaves half a file, and the mark may stay for good
                return Folder(location, entries, str(error))
            problem = str(error)
        except UnsupportedError as error:
            return Folder(location, entries, needs_upgrade=str(error))
        except FileNotFoundError:
            pass
    is_unfinished = names.INCOMPLETE in entries and names.COMMITTED not in entries
    is_debris = is_unfinished or all(map(names.parse_owner, entries))
    return Folder(location, entries, None if is_debris else problem)


def is_checkpoint_folder(location: Location, entries: Collection[str]) -> bool:
    if names.MANIFEST in entries and not any(map(names.parse_folder, entries)):
        if names.parse_folder(location.name) or (location / names.MANIFEST).read(7) == b"SHRDCKP":
            return True
    return any(names.is_content(name) for name in entries if name.endswith(names.CONTENT_SUFFIXES)) or (
        names.INCOMPLETE in entries and bool(names.parse_folder(location.name))
    )
