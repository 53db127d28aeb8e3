"""The run as one save sees it: its folders, the new checkpoint's place in it, and what is pruned afterwards."""

import os
from collections.abc import Callable
from contextlib import suppress
from shlex import quote

from shardckpt.errors import NotFoundError, ShardckptError, UnsupportedError, UsageError
from shardckpt.host.workspace import Workspace
from shardckpt.run import beside, space
from shardckpt.run.folders import Committed, Folder
from shardckpt.run.identity import KnownRun
from shardckpt.run.listing import Run
from shardckpt.run.pins import move_pin
from shardckpt.run.pruning import Pruning
from shardckpt.run.retention import Retention
from shardckpt.run.scanning import Scanner
from shardckpt.run.trainer.output import TrainerOutput
from shardckpt.saving.commit.history import RunHistory
from shardckpt.saving.draft import Identity
from shardckpt.saving.options import WriteOptions
from shardckpt.storage.location import Location
from shardckpt.text import log

_DEBRIS_TO_LINK_FROM = 2
MANY_FILES = 256  # in one checkpoint, from which on pruning is worth a thread of its own


class RunView:
    def __init__(self, step: int | None, options: WriteOptions, workspace: Workspace, history: RunHistory) -> None:
        self._step, self._options, self._workspace, self._history = step, options, workspace, history
        self._places = options.places
        self._scanner = history.output_scanner if self._places.output else history.scanner
        self._visited: set[Location] = set()
        self._is_tidying_aside = False
        self._scanned: Run | None = None
        self._had_the_label: set[Location] = set()  # just before the commit
        self.newest: Committed | None = None  # of our own kind, with a manifest that this release can read

    @property
    def last_good(self) -> Committed | None:
        with suppress(OSError):
            return self._scanned.last_good if self._scanned else None
        return None

    def scan(self, place: Location) -> Run:
        """Lists the run and its fallback. `place` is the one of the two that is being written to."""
        self._history.wait_for_tidying()
        identities = self._history.next_identities
        try:
            run = self._list(self._places.dir, self._places.fallback)
        except NotFoundError as error:
            raise UsageError(str(error)) from None
        except OSError:
            # Either folder can do without the other only while the order of the checkpoints is still known.
            if not (self._places.fallback and self._places.dir in identities):
                raise
            owner = KnownRun(self._places.dir, identities[self._places.dir].run)
            run = self._list(place, owner=owner if place == self._places.fallback else None)
        else:
            if self._places.fallback:
                identities[self._places.dir] = _next_identity(run)
        self._scanned = run
        self.newest = next((folder for folder in run.committed if folder.summary.ranks), None)
        if run.is_one_checkpoint:
            raise UsageError(
                f"{self._places.dir} is a checkpoint, which is never modified. Save to the run folder above it."
            )
        if run.unreadable:
            raise UnsupportedError(
                f"Cannot save to {self._places.dir}, since the order of its checkpoints is unknown. "
                f"{run.unreadable[0].needs_upgrade}"
            )
        return run

    def _list(self, location: Location, fallback: Location | None = None, owner: KnownRun | None = None) -> Run:
        if output := self._places.output:
            if not self._visited:
                self._scanner.arrive(location)
                self._visited.add(location)
            return TrainerOutput(location, fallback, owner, output.check_stock, self._step, self._scanner)
        return self._list_run(location, fallback, owner)

    def _list_run(self, location: Location, fallback: Location | None = None, owner: KnownRun | None = None) -> Run:
        scanner = self._history.scanner
        new_places = {location, fallback or location} - self._visited
        for place in new_places:
            scanner.arrive(place)
        run = Run(location, fallback, scanner, owner)
        self._visited |= new_places
        while new_places and run.look_afresh(_newest(run)):  # they give the sequence, and the shards to link
            pass
        return run

    def leave(self) -> None:
        if not self._is_tidying_aside:
            self._leave()

    def _leave(self) -> None:
        while self._visited:
            self._scanner.leave(self._visited.pop())

    def take_identity(self, place: Location, own: Location) -> Identity:
        with self._history.scanner.passing_over(own):
            run = self.scan(place)
        label = self._options.pin_label
        self._had_the_label = {folder.location for folder in run.committed if label and label in folder.pins}
        identity, identities = _next_identity(run), self._history.next_identities
        if self._places.fallback:
            identity = max(identity, identities[self._places.dir])
            identities[self._places.dir] = identity._replace(sequence=identity.sequence + 1)
        return identity

    def folders_to_link_from(self, run: Run, own: Location) -> list[Folder]:
        """The newest checkpoint and the newest full one, here and in reuse_from, and what unfinished saves left."""
        debris = [folder for folder in run.debris if folder.location != own][-_DEBRIS_TO_LINK_FROM:]
        return [*_newest(run), *self._reusable_elsewhere(), *debris]

    def _reusable_elsewhere(self) -> list[Committed]:
        if not (location := self._places.reuse_from):
            return []
        try:
            if found := _newest(Run(location, scanner=Scanner(closely=False))):
                return found
            log.warning("reuse_from=%s holds no checkpoint, so nothing is reused from it.", location)
        except OSError as error:
            log.warning("reuse_from=%s cannot be read, so nothing is reused from it: %s.", location, error.strerror)
        return []

    def make_room(self, place: Location, last_resort: bool = False) -> bool:
        return space.make_room(self._pruning(self.scan(place)), place, last_resort)

    def drop_an_export(self, place: Location) -> bool:
        """A checkpoint matters more than a second copy of older weights. Those that people will want go last."""
        if not (output := self._places.output):
            return False
        with suppress(OSError, ShardckptError):
            ours = [each for each in self.scan(place).committed if each.place == place and each.summary.ranks]
            for folder in sorted(reversed(ours), key=lambda each: bool(each.pins) or each.step == output.best):
                if beside.export_of(folder):
                    beside.drop_export(folder)
                    log.warning("Deleted the exported weights beside %s, to make room.", folder.location)
                    return True
        return False

    def _pruning(self, run: Run) -> Pruning:
        return Pruning(run, self._options.retention, self._workspace, self._step)

    def tidy(self, place: Location, saved: Location, file_count: int, then: Callable[[Run], None]) -> None:
        """The save waits for it only as long as that does not grow with the number of files."""
        earlier = (folder.summary.file_count for folder in self._scanned.committed) if self._scanned else ()
        if max(file_count, *earlier, 0) < MANY_FILES or not self._history.is_lasting:
            return self._tidy(place, saved, then)

        def tidy_and_leave() -> None:
            try:
                self._tidy(place, saved, then)
            finally:
                self._leave()

        self._is_tidying_aside = True
        self._history.tidy_aside(tidy_and_leave)

    def _tidy(self, place: Location, saved: Location, then: Callable[[Run], None]) -> None:
        """Moves the pin and prunes. The checkpoint is safe by now, so nothing here may fail the save."""
        label = self._options.pin_label
        try:
            run = self.scan(place)
            mine = next((folder for folder in run.committed if folder.location == saved), None)
            if mine and label:
                earlier = [folder for folder in run.committed if folder.location in self._had_the_label]
                unpinned = move_pin(earlier, label, saved)
                self._scanner.note_changed(unpinned)
                run.look_afresh(unpinned)
            if self._places.output and sum(folder.step == self._step for folder in run.committed) > 1:
                self._delete_superseded(run)
                run = self.scan(place)
            pruning = self._pruning(run)
            # Another job may have committed since, which makes this one look old.
            surplus = [folder for folder in pruning.surplus() if folder.location != saved]
            pruning.delete_debris(pruning.debris())
            pruning.delete_surplus(surplus)
            self._warn_of(run, pruning.spared)
            then(run)
            for name in run.notes if place == run.location else ():
                (place / name).remove()
        except (OSError, ShardckptError) as error:
            log.warning("The checkpoint is saved, but pruning %s failed: %s", self._places.dir, error)

    def warn_that_nothing_is_pruned(self, place: Location) -> None:
        self._history.warn_once(
            f"Checkpoints are saved in {place}, but nothing is pruned there, since this job may not delete. Allow "
            "that (s3:DeleteObject on S3, --allow-delete for Mountpoint), or run `shardckpt prune` where it is allowed."
        )

    def _delete_superseded(self, output: Run) -> None:
        """A Trainer has one checkpoint for each step, whatever its limit."""
        output.leave_out(folder for folder in output.folders if folder.step != self._step)
        pruning = Pruning(output, Retention(keep=1), self._workspace)
        pruning.delete_surplus(pruning.surplus())

    def _warn_of(self, run: Run, spared: Committed | None) -> None:
        options = self._options
        if spared and not spared.summary.has_diverged:  # which a resume has gone back from
            fallback = f" --fallback {quote(self._places.fallback.path)}" if self._places.fallback else ""
            self._history.warn_once(
                f"{spared.location} is kept, since its step is above those being saved. Was the job started again "
                f"without resuming? To remove it: shardckpt prune {quote(str(self._places.dir))} "
                f"{options.retention.flags()}{fallback}"
            )
        for best, _ in options.retention.keep_best:
            if options.metrics and not any(best.metric in folder.metrics for folder in run.committed):
                self._history.warn_once(f"keep_best keeps nothing so far. {best.not_found(run)}")


def _newest(run: Run) -> list[Committed]:
    """The newest checkpoint, and the newest full one."""
    full = next((folder for folder in run.committed if not folder.summary.partial), None)
    return list(dict.fromkeys(filter(None, (*run.committed[:1], full))))


def _next_identity(run: Run) -> Identity:
    return Identity(run.next_sequence, run.run_id or os.urandom(16).hex())
