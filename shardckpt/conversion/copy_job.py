"""One checkpoint's copy: its place in the other run, and the pins and files that go with its shards."""

import errno

from shardckpt.conversion.privacy import private
from shardckpt.conversion.writers.output import copied_file, place
from shardckpt.errors import UsageError
from shardckpt.format import names
from shardckpt.format.beside import Beside
from shardckpt.format.manifest import with_fields
from shardckpt.host.workers import ProgressCallback
from shardckpt.host.workspace import Workspace
from shardckpt.run import beside
from shardckpt.run.folders import Committed
from shardckpt.run.listing import Run
from shardckpt.run.pins import add_pin, move_pin, pin_file
from shardckpt.run.scanning import RememberingScanner
from shardckpt.run.trainer.output import run_at
from shardckpt.run.trainer.stock import STATE_FILE, Stock
from shardckpt.run.verify import findings_in
from shardckpt.saving.commit.transaction import SaveResult
from shardckpt.saving.draft import MakeManifest
from shardckpt.saving.options import WriteOptions
from shardckpt.saving.places import Places
from shardckpt.storage.access import Audience, audience_of
from shardckpt.storage.location import Location


class CopyJob:
    def __init__(self, source: Committed, destination: Location, audience: Audience, workspace: Workspace) -> None:
        source.require_all_parts()
        self._source, self._destination, self._workspace = source, destination, workspace
        self.audience = audience
        manifest = source.manifest()
        self._beside = beside.files_of(source)
        inside = (*beside.files_below(source.location), *filter(names.is_metrics, source.entries))
        self._inside = {name: source.location / name for name in inside}
        self._there = [
            folder for folder in run_at(destination, closely=False).committed if not isinstance(folder, Stock)
        ]
        if other := next((folder for folder in self._there if folder.summary.run != manifest.run), None):
            raise self._another_run(other)
        of_that_moment = (folder for folder in self._there if folder.summary.created == manifest.created)
        self._copies = [folder for folder in of_that_moment if folder.manifest().identity == manifest.identity]
        self.home = self._home(STATE_FILE in self._beside or STATE_FILE in manifest.beside)

    def _another_run(self, other: Committed) -> UsageError:
        return UsageError(f"{self._destination} holds another run ({other.location.name}). Copy to a new folder.")

    def _home(self, is_a_trainers: bool) -> Location:
        """A Trainer finds a checkpoint, and its files, in a `checkpoint-N`."""
        destination = self._destination
        if not is_a_trainers or names.parse_trainer_folder(destination.name) is not None or Run(destination).folders:
            return destination
        return destination / names.trainer_folder(self._source.step)

    def find_made(self, progress: ProgressCallback | None) -> SaveResult | None:
        """Where there is an intact copy already, which it then brings up to date."""
        for existing in self._copies:
            if not (existing.parts.lacking or findings_in(existing, self._workspace, progress)):
                self._complete(existing)
                return SaveResult(existing.location.public, self._source.step, 0, existing.describe().size)
        return None

    def manifest(self) -> MakeManifest:
        beside.require_intact(self._source)
        manifest, sequence = self._source.manifest_bytes(), self._sequence()
        if sequence != self._source.summary.sequence:
            manifest = with_fields(manifest, sequence=sequence)
        return lambda _: manifest

    def options(self, places: Places, check_space: bool, progress: ProgressCallback | None) -> WriteOptions:
        options = WriteOptions(
            places, verify=True, check_space=check_space, progress=progress, before_commit=self._add_the_rest
        )
        return private(options, self.audience)

    def _sequence(self) -> int:
        """It keeps its place in the order, unless its run has been set back, as by a restore, and has gone on since."""
        own = self._source.summary
        if self._copies:
            return self._copies[0].summary.sequence
        newest = max(self._there, key=lambda folder: folder.summary.sequence, default=None)
        if newest is None or newest.summary.sequence < own.sequence:
            return own.sequence
        if (newest.summary.created or 0) < (own.created or 0):
            return newest.summary.sequence + 1
        if newest.summary.sequence == own.sequence:
            raise self._another_run(newest)
        return own.sequence

    def _add_the_rest(self, folder: Location) -> Beside:
        """Before the commit. The manifest has the digests already."""
        self._add_files(folder, self._root_for(folder) if self._beside else folder)
        for name in (names.COPIED, *map(pin_file, self._source.pins)):
            (folder / name).touch()
        return {}

    def _complete(self, existing: Committed) -> None:
        """The source may have gained pins and files since that copy was made, or have become more private."""
        for label in set(self._source.pins).difference(existing.pins):
            add_pin(existing, label)
        self.audience.restrict(existing.location)
        if self._beside:
            beside.require_intact(self._source)
            root = beside.root_of(existing) if beside.files_of(existing) else self._root_for(existing.location)
            self._add_files(existing.location, root)
        else:
            self._copy_files(self._inside, existing.location)

    def _add_files(self, folder: Location, root: Location) -> None:
        self._copy_files(self._inside, folder)
        self._copy_files(self._beside, root)
        if self._beside and (amendment := self._source.location / names.AMENDMENT).stat():
            self._copy_files({names.AMENDMENT: amendment}, folder)
        elif not self._beside and self._source.manifest().beside:  # they have gone to a newer checkpoint
            (folder / names.AMENDMENT).touch()

    def _root_for(self, folder: Location) -> Location:
        """Where their framework looks for them, unless they would replace other files or pass for another's there."""
        root = folder.parent
        is_alone = all(each.location == folder or each in self._copies for each in Run(root).committed)
        is_free = is_alone and not (folder / names.BESIDE).stat()
        taken = (
            name for name, file in self._beside.items() if (root / name).stat() and not _are_equal(file, root / name)
        )
        return root if is_free and not any(taken) else folder / names.BESIDE

    def _copy_files(self, files: dict[str, Location], root: Location) -> None:
        missing = {
            name: file for name, file in files.items() if not ((root / name).stat() and _are_equal(file, root / name))
        }
        for name, file in missing.items():
            place(root, {name: copied_file(file)}, None, self.audience & audience_of([file]))
            if not _are_equal(file, root / name):
                (root / name).remove()
                raise OSError(errno.EIO, "A file read back differently from how it was written", (root / name).path)

    def move_labels(self, result: SaveResult, scanner: RememberingScanner) -> None:
        """A restore takes no label from a run's own."""
        copied = Location(self._destination.storage, str(result.path))
        is_a_restore = names.COPIED in self._source.entries
        others = [
            folder
            for folder in self._there
            if self._source.pins and (not is_a_restore or names.COPIED in folder.entries)
        ]
        losers = [each for label in self._source.pins for each in move_pin(others, label, copied)]
        for changed in (copied, *(each.location for each in losers)):
            scanner.forget(changed)


def _are_equal(first: Location, second: Location) -> bool:
    return beside.size_and_digest(first) == beside.size_and_digest(second)
