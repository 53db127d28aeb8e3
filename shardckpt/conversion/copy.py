"""copy: a verified, resumable copy of a checkpoint into another run folder, with its pins and the files beside it."""

import errno
from functools import partial

from shardckpt.api.session import session_after_saves_to
from shardckpt.arguments import checking
from shardckpt.conversion.once import once_for_the_job
from shardckpt.conversion.privacy import audience_of_sources, private
from shardckpt.conversion.writers.output import copied_file, place
from shardckpt.errors import DamagedError, NotFoundError, UnsupportedError, UsageError
from shardckpt.format import names
from shardckpt.format.beside import Beside
from shardckpt.format.manifest import with_sequence
from shardckpt.host.workers import ProgressCallback
from shardckpt.host.workspace import Workspace
from shardckpt.run import beside
from shardckpt.run.folders import Committed
from shardckpt.run.listing import Run
from shardckpt.run.pins import add_pin, move_pin, pin_file
from shardckpt.run.selectors import Selector, again_if_pruned, one_checkpoint, selector
from shardckpt.run.trainer.output import run_at
from shardckpt.run.trainer.stock import STATE_FILE, Stock
from shardckpt.run.verify import findings_in
from shardckpt.saving.commit.transaction import SaveResult
from shardckpt.saving.draft import Draft
from shardckpt.saving.options import WriteOptions
from shardckpt.saving.places import Places
from shardckpt.shards.writing.sources import FileShard, StoredShard
from shardckpt.storage.access import EVERYBODY, Audience, audience_of
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, PathLike, StorageOptions, locate


@checking
def copy(
    src: PathLike,
    dst: PathLike,
    *,
    step: int | str | None = None,
    check_space: bool = True,
    progress: ProgressCallback | None = None,
    storage_options: StorageOptions = None,
) -> SaveResult:
    """Copies one checkpoint into the run folder `dst`. Every byte is checked when read and read back when written."""
    return _copy_once(locate(src), locate(dst), selector(step), check_space, progress)


@checking
def copy_all(
    src: PathLike,
    dst: PathLike,
    *,
    check_space: bool = True,
    progress: ProgressCallback | None = None,
    storage_options: StorageOptions = None,
) -> tuple[list[SaveResult], list[str]]:
    """The oldest first, each with links to the one before. Returns the copies, and why any could not be made."""
    origin, destination = locate(src), locate(dst)
    session_after_saves_to(origin, destination)
    with explaining(f"list {origin}"):
        run = run_at(origin, closely=False)
        if not run.committed:
            raise run.not_found()
        audience = audience_of([origin])
    results: list[SaveResult] = []
    problems = [str(folder.problem or folder.needs_upgrade) for folder in (*run.without_manifest, *run.unreadable)]
    for folder in reversed(run.committed):
        before = Location(destination.storage, str(results[-1].path)) if results else None
        try:
            own = audience & audience_of([folder.location.parent])
            results.append(_copy_once(folder.location, destination, None, check_space, progress, before, own))
        except (DamagedError, NotFoundError, UnsupportedError) as error:
            problems += [str(error)] if folder.is_still_there() else []  # or it has been pruned meanwhile
    return results, problems


def _copy_once(
    origin: Location,
    destination: Location,
    step: Selector,
    check_space: bool,
    progress: ProgressCallback | None,
    link_from: Location | None = None,
    audience: Audience = EVERYBODY,
) -> SaveResult:
    session = session_after_saves_to(origin, destination)

    def copy_one(picked: list[Committed]) -> SaveResult:
        picked.append(source := one_checkpoint(run_at(origin, closely=False), step))
        if destination in (source.location, source.location.parent, source.place, _output_of(source)):
            raise UsageError(f"{source.location} is already in {destination}. Copy it to another folder.")
        job = _Copy(source, destination, audience & audience_of_sources([origin], picked), session.workspace)
        if existing := job.intact_copy(progress):
            job.complete(existing)
            result = SaveResult(existing.location.public, source.step, 0, existing.describe().size)
        else:
            places, draft = Places(job.home, reuse_from=link_from), job.draft()
            options = WriteOptions(
                places, verify=True, check_space=check_space, progress=progress, before_commit=job.add_the_rest
            )
            with session.transaction_aside(source.step, private(options, job.audience)) as transaction:
                result = transaction.run(draft)
        for changed in job.move_labels(Location(destination.storage, str(result.path))):
            session.runs.scanner.forget(changed)
        return result

    with explaining(f"copy {origin} to {destination}"):
        return once_for_the_job(session, partial(again_if_pruned, copy_one), SaveResult, [origin], step, destination)


def _output_of(folder: Committed) -> Location | None:
    outer = folder.location.parent
    return None if names.parse_trainer_folder(outer.name) is None else outer.parent


class _Copy:
    def __init__(self, source: Committed, destination: Location, audience: Audience, workspace: Workspace) -> None:
        self._source, self._destination, self._workspace = source, destination, workspace
        self.audience, manifest = audience, source.manifest()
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

    def intact_copy(self, progress: ProgressCallback | None) -> Committed | None:
        return next((each for each in self._copies if not findings_in(each, self._workspace, progress)), None)

    def draft(self) -> Draft[FileShard]:
        """The same bytes under the same names."""
        source, checkpoint = self._source, self._source.open(self._workspace)
        beside.require_intact(source)
        records = {record.name: record for record in checkpoint.shards(range(checkpoint.ranks))}
        checkpoint.require(records)
        shards = [FileShard(at, StoredShard(record, source.location)) for at, record in enumerate(records.values())]
        indexes = [checkpoint.index_bytes(rank) for rank in range(checkpoint.ranks)]

        manifest, sequence = source.manifest_bytes(), self._sequence()
        if sequence != source.summary.sequence:
            manifest = with_sequence(manifest, sequence)
        return Draft(shards, lambda _: indexes, lambda _: manifest)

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

    def add_the_rest(self, folder: Location) -> Beside:
        """Before the commit. The manifest has the digests already."""
        self._add_files(folder, self._root_for(folder) if self._beside else folder)
        for name in (names.COPIED, *map(pin_file, self._source.pins)):
            (folder / name).touch()
        return {}

    def complete(self, existing: Committed) -> None:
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

    def move_labels(self, copied: Location) -> list[Location]:
        """Returns the checkpoints whose pins may have changed. A restore takes no label from a run's own."""
        is_a_restore = names.COPIED in self._source.entries
        others = [
            folder
            for folder in self._there
            if self._source.pins and (not is_a_restore or names.COPIED in folder.entries)
        ]
        losers = [each for label in self._source.pins for each in move_pin(others, label, copied)]
        return [copied, *(each.location for each in losers)]


def _are_equal(first: Location, second: Location) -> bool:
    return beside.size_and_digest(first) == beside.size_and_digest(second)
