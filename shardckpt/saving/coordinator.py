"""The first rank's side of a save: claim a folder, find room, see every file, write the manifest, prune."""

import errno
import os
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from shardckpt.errors import NotFoundError, ShardckptError, StorageError, UsageError
from shardckpt.format import names
from shardckpt.ranks.team import Team
from shardckpt.run import claims, space
from shardckpt.run.claims import Claim
from shardckpt.run.folders import Committed, Folder, examine
from shardckpt.run.listing import Run
from shardckpt.run.pins import move_pin, pin_file
from shardckpt.run.retention import clearable_debris
from shardckpt.saving.options import WriteOptions
from shardckpt.storage.cancellation import pause
from shardckpt.storage.explain import OUT_OF_SPACE, detail_of, storage_error
from shardckpt.storage.location import Location
from shardckpt.stream.reader import size_problem
from shardckpt.stream.writer import Job, write_checked
from shardckpt.text import byte_size, log, some_of

Order = dict[str, Any]
Orders = Generator[Order, list[Any], None]
_DEBRIS_SOURCES = 2
_latest: dict[Location, tuple[int, str]] = {}  # the next sequence and the id of each run that has a fallback


class Draft:
    """What there is to write."""

    step: int | None
    jobs: list[Job]

    def indexes(self) -> list[bytes]:
        """This rank's, once its jobs are done."""
        raise NotImplementedError

    def manifest(self, run: str, sequence: int, indexes: tuple[str, ...], files: dict[str, int]) -> bytes:
        raise NotImplementedError

    def on_stored(self, job: Job) -> None:
        """Called from a worker thread."""

    def check_unchanged(self) -> None:
        """The last chance to stop the commit."""


class Committer:
    def __init__(self, team: Team, draft: Draft, options: WriteOptions) -> None:
        self._team, self._draft, self._options = team, draft, options
        self._claims: dict[Location, Claim] = {}
        self._needed = 0  # bytes still to write in the current place
        self._stored: list[tuple[str, int, bool]] = []
        self._run: Run | None = None
        self._may_be_committed = False
        self._failed_over = False

    def orders(self) -> Orders:
        """Takes the ranks' reports by `send`, and yields what all are to do next. The first report is a size."""
        total = sum((yield {}))
        places = [place for place in self._options.places[:2] if place]
        failures = []
        try:
            for place in places:
                self._needed = total
                try:
                    done = yield from self._save_in(place)
                    break
                except OSError as error:
                    failures.append(self._explained(place, error))
                    if self._may_be_committed or place is places[-1]:
                        self._give_space_back(error)
                        failures[-1].args = (" ".join(map(str, failures)),)
                        raise failures[-1] from error
                    log.warning("%s Going on in %s.", failures[-1], places[-1])
                    self._failed_over = True
        finally:
            for claim in self._claims.values():
                claim.release()
        self._tidy(place, done["written"])
        yield done

    def _scan(self) -> Run:
        options = self._options
        try:
            self._run = Run(options.dir, options.fallback)
        except NotFoundError as error:
            raise UsageError(str(error)) from None
        except OSError:
            # Either folder can do without the other only while the order of the checkpoints is still known.
            if not (options.fallback and options.dir in _latest):
                raise
            self._run = Run(options.fallback if self._failed_over else options.dir)
        else:
            if options.fallback:
                _latest[options.dir] = _next_identity(self._run)
        if self._run.is_one_checkpoint:
            raise UsageError(
                f"{options.dir} is a checkpoint, which is never modified. Save to the run folder above it."
            )
        return self._run

    def _save_in(self, place: Location) -> Generator[Order, list[Any], Order]:
        options = self._options
        deadline = time.monotonic() + options.wait_for_space
        order, measured, cleared, delay = None, False, False, 0.0
        while True:
            try:
                order = order or self._claim(place)
                if not measured and space.is_short(place, self._needed):
                    # Hashing and linking take no room, and tell exactly how much is needed.
                    self._take((yield {**order, "do": "reuse"}))
                    measured = True
                if space.is_short(place, self._needed):
                    raise OSError(errno.ENOSPC, "Checked before writing")
                reports = yield {**order, "do": "write"}
                order["distrust"], measured = False, True
                self._take(reports)
                return self._commit(self._claims[place], order["folder"], reports)
            except OSError as error:
                if error.errno not in OUT_OF_SPACE or self._may_be_committed:
                    raise
                if not cleared:
                    cleared = True
                    self._make_room(place, measured)
                    continue
                if time.monotonic() >= deadline:
                    raise
                if not delay:
                    log.warning(
                        "Waiting up to %g s for %s of room in %s.",
                        options.wait_for_space,
                        byte_size(self._needed),
                        place,
                    )
            delay = min(delay * 2 or 0.1, 2)
            pause(max(0, min(delay, deadline - time.monotonic())))
            yield {"do": "wait"}

    def _claim(self, place: Location) -> Order:
        options, run = self._options, self._scan()
        if not any(folder.location.parent == place for folder in run.committed):
            place.make_folders()
        if place not in self._claims:
            self._claims[place] = Claim.for_save(place, self._draft.step, run.next_sequence, run.folders)
        claim = self._claims[place]
        sources: list[Folder] = []
        if options.reuse:
            for earlier in (run, *([_reusable(options.reuse_from)] if options.reuse_from else ())):
                full = [folder for folder in earlier.committed if not folder.manifest.partial]
                sources += dict.fromkeys(earlier.committed[:1] + full[:1])
            sources += [folder for folder in run.debris if folder.location != claim.folder][-_DEBRIS_SOURCES:]
        elif run.debris:
            claim.remove_content()  # it may hold links
        return {
            "folder": self._reference(claim.folder),
            "owner": claim.owner,
            "sources": [self._reference(folder.location) for folder in sources],
            "distrust": any(folder.problem for folder in sources),
        }

    def _reference(self, folder: Location) -> tuple[int, str]:
        places = self._options.places
        return (places.index(folder.parent), folder.name) if folder.parent in places else (places.index(folder), "")

    def _take(self, reports: list[dict[str, Any]]) -> None:
        if blind := [rank for rank, report in enumerate(reports) if "unshared" in report]:
            raise StorageError(
                f"Rank {some_of(blind)} does not see the folder that rank 0 made in {self._options.dir}. All ranks "
                "must save to one shared filesystem or bucket: a checkpoint spread over local disks cannot be resumed."
            )
        self._needed = sum(report["missing"] for report in reports)
        self._stored = [shard for report in reports for shard in report["shards"]]
        failures = [(rank, report["failure"]) for rank, report in enumerate(reports) if "failure" in report]
        # One that waiting cannot cure comes first.
        for rank, (number, detail) in sorted(failures, key=lambda failure: failure[1][0] in OUT_OF_SPACE):
            raise OSError(number, detail + (f", on rank {rank}" if len(reports) > 1 else ""))

    def _make_room(self, place: Location, know_what_is_needed: bool) -> None:
        if place in self._claims and know_what_is_needed:
            self._claims[place].remove_content(but={name for name, _, _ in self._stored})
        space.make_room(self._scan(), place, self._options.retention)

    def _commit(self, claim: Claim, reference: Any, reports: list[dict[str, Any]]) -> Order:
        indexes = [index for report in reports for index in report["indexes"]]
        files = {name: size for name, size, _ in self._stored} | dict(indexes)
        claim.check()
        self._see(claim.folder, files)
        sequence, identity = _next_identity(self._scan())
        if self._options.fallback:
            sequence, identity = max((sequence, identity), _latest[self._options.dir])
            _latest[self._options.dir] = sequence + 1, identity
        data = self._draft.manifest(identity, sequence, tuple(name for name, _ in indexes), files)
        if self._options.pin_label:
            (claim.folder / pin_file(self._options.pin_label)).touch()
        claim.folder.sync()
        self._team.commit_or_fail()
        self._write_manifest(claim, data)
        try:
            claim.remove_content(but=files)
            claim.unmark()
        except OSError as error:
            log.warning("%s is committed, but could not be tidied: %s.", claim.folder, detail_of(error))
        reused = sum(size for _, size, was_reused in self._stored if was_reused)
        return {
            "do": "return",
            "folder": reference,
            "written": sum(files.values()) + len(data) - reused,
            "reused": reused,
        }

    def _see(self, folder: Location, files: dict[str, int]) -> None:
        deadline = time.monotonic() + self._team.patience
        listed = folder.list()
        for name, size in files.items():
            entry = listed.get(name)
            while problem := size_problem(folder / name, entry, size):
                if time.monotonic() > deadline:
                    raise OSError(errno.EIO, f"A file that was written cannot be seen: {problem}")
                pause(0.1)
                entry = (folder / name).stat()

    def _write_manifest(self, claim: Claim, data: bytes) -> None:
        file = claim.folder / names.MANIFEST
        self._may_be_committed = True
        try:
            write_checked(file, data, self._options.verify)
        except OSError as error:
            if error.errno in OUT_OF_SPACE and not isinstance(examine(claim.folder), Committed):
                file.remove()
                self._may_be_committed = False
            raise
        claim.folder.sync()
        try:
            claim.check()
        except OSError as error:
            if error.errno == errno.ECANCELED:  # its shards are being deleted
                file.remove()
            raise

    def _explained(self, place: Location, error: OSError) -> StorageError:
        good = self._run.last_good if self._run else None
        facts = [
            space.facts(place, self._needed),
            "The new checkpoint may or may not have been committed."
            if self._may_be_committed
            else "Nothing was committed.",
            f"The last good checkpoint is {good.location}." if good else "There is no earlier checkpoint.",
        ]
        return storage_error(f"save to {place}", error.errno, detail_of(error), " ".join(facts))

    def _give_space_back(self, error: OSError) -> None:
        """After any other failure the shards stay, for a repeated save to find."""
        for claim in self._claims.values():
            if not self._may_be_committed and (
                error.errno in OUT_OF_SPACE or space.is_short(claim.folder, self._needed)
            ):
                with suppress(OSError):
                    claim.check()
                    claim.delete()

    def _tidy(self, place: Location, written: int) -> None:
        """The checkpoint is safe by now, so nothing here may fail the save."""
        try:
            run = self._scan()
            mine = next((folder for folder in run.committed if folder.location == self._claims[place].folder), None)
            if mine and self._options.pin_label:
                move_pin(run, self._options.pin_label, mine)
                run = self._scan()
            surplus = self._options.retention.surplus(run)
            if self._options.retention.rests_on_older(run, surplus):
                surplus = self._options.retention.proven_surplus(run)
            gone = {folder for folder in (*clearable_debris(run), *surplus) if claims.delete(folder)}
            run.committed = [folder for folder in run.committed if folder not in gone]
            space.warn_if_next_will_not_fit(run, place, written, self._options.retention)
        except (OSError, ShardckptError) as error:
            log.warning("The checkpoint is saved, but pruning %s failed: %s", self._options.dir, error)


def _next_identity(run: Run) -> tuple[int, str]:
    return run.next_sequence, run.committed[0].manifest.run if run.committed else os.urandom(16).hex()


def _reusable(location: Location) -> Run:
    run = Run(location)
    if not run.committed:
        log.warning("reuse_from=%s holds no checkpoint, so nothing is reused from it.", location)
    return run
