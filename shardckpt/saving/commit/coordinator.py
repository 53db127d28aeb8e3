"""The first rank's decisions in a transaction: which folder to write, when to commit, and how to outlast a failure."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from shardckpt.errors import StorageError
from shardckpt.format.manifest import saved_for
from shardckpt.host.workspace import Workspace
from shardckpt.ranks.team import Team
from shardckpt.run import space
from shardckpt.run.claims import Claim
from shardckpt.run.listing import Run
from shardckpt.saving.commit.history import RunHistory
from shardckpt.saving.commit.messages import Done, Failed, Order, Report, Unshared, Wait, Write, Written
from shardckpt.saving.commit.run_view import RunView
from shardckpt.saving.commit.steps import Commit
from shardckpt.saving.divergence import finiteness
from shardckpt.saving.draft import MakeManifest, Outcome
from shardckpt.saving.options import WriteOptions
from shardckpt.shards.writing.non_finite import NonFinite
from shardckpt.storage.cancellation import pause
from shardckpt.storage.explain import OUT_OF_SPACE, detail_of, storage_error
from shardckpt.storage.location import Location
from shardckpt.text import byte_size, log, some_of

_Step = Callable[[], Order]


@dataclass
class _Attempt:
    """The try at saving in one place: the run's folder, or its fallback."""

    place: Location
    needed: space.Need  # what is still to write there
    deadline: float  # for room to appear
    claim: Claim | None = None
    order: Write | None = None
    stored: frozenset[str] | None = None  # the shards that are there; None until the ranks have said
    has_made_room: bool = False
    may_link: bool = True
    delay: float = 0


class Coordinator:
    def __init__(
        self,
        team: Team,
        step: int | None,
        options: WriteOptions,
        workspace: Workspace,
        history: RunHistory,
    ) -> None:
        self._step, self._options, self._places = step, options, options.places
        self._workspace, self._accepted = workspace, history.accepted
        self._run = RunView(step, options, workspace, history)
        self._commit = Commit(team, options, workspace.slots)
        self._attempts: list[_Attempt] = []
        self._failures: list[StorageError] = []
        self._sizes: list[int] = []
        self._last_order: Order | None = None

    def begin(self, sizes: list[int]) -> Order:
        self._sizes = sizes
        self._move_to(self._places.dir)
        return self._decide(self._next_round)

    def commit(self, manifest: MakeManifest, reports: list[Report]) -> Order:
        return self._decide(partial(self._conclude_round, manifest, reports))

    def _release(self) -> None:
        for attempt in self._attempts:
            if attempt.claim:
                attempt.claim.release()

    def close(self) -> None:
        self._release()
        self._run.leave()

    def _move_to(self, place: Location) -> None:
        self._attempts.append(_Attempt(place, self._whole_need(place), time.monotonic() + self._options.wait_for_space))

    def _whole_need(self, place: Location) -> space.Need:
        return self._places.need(place, [(size,) for size in self._sizes])

    def _warn_of_space(self, place: Location, written: int, run: Run) -> None:
        if self._options.check_space:
            space.warn_if_next_will_not_fit(run, partial(self._room_for, place), written, self._options.retention)

    def _room_for(self, place: Location, total: int) -> space.Room:
        """For that many bytes, which fall on the machines as those of this checkpoint do."""
        whole = max(1, sum(self._sizes))
        need = {machine: total * max(1, size) // whole for machine, size in self._whole_need(place).items()}
        return self._places.room(place, Counter(need))

    def _decide(self, step: _Step) -> Order:
        """Takes the step and, while the storage fails, each remedy that is left."""
        while True:
            try:
                self._last_order = step()
                return self._last_order
            except OSError as error:
                step = self._remedy(error)

    def _next_round(self) -> Write:
        attempt = self._attempts[-1]
        attempt.order = attempt.order or self._claim(attempt)
        if not self._looks_short(attempt.place, attempt.needed):
            return attempt.order
        if attempt.stored is None:
            # Hashing and linking take no room, and tell exactly how much is needed.
            return replace(attempt.order, only_reuse=True)
        raise space.LooksFull

    def _looks_short(self, place: Location, needed: space.Need) -> bool:
        return self._options.check_space and self._places.room(place, needed).is_short

    def _claim(self, attempt: _Attempt) -> Write:
        options, place = self._options, attempt.place
        run = self._run.scan(place)
        home = self._places.home_in(place, self._step)
        if not any(folder.location.parent == home for folder in run.committed):
            home.make_folders()
        if attempt.claim is None:
            attempt.claim = Claim.for_save(home, self._step, run.next_sequence, [*run.folders, *run.foreign])
        claim = attempt.claim
        self._places.extend(claim)
        options.when_claimed(claim.folder)
        earlier = self._run.folders_to_link_from(run, claim.folder) if options.reuse and attempt.may_link else []
        if not options.reuse and run.debris:
            claim.remove_content()  # it may hold links
        references = tuple(self._places.reference_to(folder.location) for folder in earlier)
        is_damage_known = any(folder.problem for folder in earlier)
        return Write(self._places.reference_to(claim.folder), claim.owner, references, distrust=is_damage_known)

    def _conclude_round(self, manifest: MakeManifest, reports: list[Report]) -> Order:
        order, attempt = self._last_order, self._attempts[-1]
        if not isinstance(order, Write):
            return self._next_round()
        if blind := [rank for rank, report in enumerate(reports) if isinstance(report, Unshared)]:
            raise StorageError(
                f"Rank {some_of(blind)} does not see the folder that rank 0 made in {self._places.dir}. All ranks "
                "must save to one shared filesystem or bucket. For each machine's own disk, pass NodeLocal(path)."
            )
        written = [report for report in reports if isinstance(report, Written)]
        attempt.needed = self._places.need(attempt.place, [report.missing for report in written])
        if order.only_reuse:
            _raise_failure(reports)
        attempt.stored = frozenset(name for report in written for name, _, _ in report.shards)
        if order.only_reuse:
            return self._next_round()
        attempt.order = replace(order, distrust=False)
        _raise_failure(reports)
        return self._finish(attempt, manifest, written)

    def _finish(self, attempt: _Attempt, manifest: MakeManifest, reports: list[Written]) -> Done:
        assert attempt.claim
        folder = attempt.claim.folder
        files = self._see_all_files(attempt.claim, reports)
        outcome = self._outcome(attempt.place, folder, files, reports)
        data = manifest(outcome)
        self._commit.complete(attempt.claim, data, files)
        self._release()
        self._options.after_commit(folder)

        reused = sum(size for report in reports for _, size, was_reused in report.shards if was_reused)
        written = sum(files.values()) + len(data) - reused
        if turned := outcome.finiteness.turned:
            log.warning("%s is saved with NaN or Inf in %s. %s", folder, some_of(turned, 3), self._last_good())
        if self._commit.is_forbidden_to_delete:
            self._run.warn_that_nothing_is_pruned(attempt.place)
        else:
            self._run.tidy(attempt.place, folder, len(files), partial(self._warn_of_space, attempt.place, written))
        return Done(self._places.reference_to(folder), written, reused)

    def _see_all_files(self, claim: Claim, reports: list[Written]) -> dict[str, int]:
        """Returns their sizes, once every shard and index shows where it belongs."""
        shards_by_rank = [{name: size for name, size, _ in report.shards} for report in reports]
        shards = {name: size for own in shards_by_rank for name, size in own.items()}
        indexes = dict(index for report in reports for index in report.indexes)
        files = shards | indexes
        self._places.complete(claim.folder, shards_by_rank, indexes)
        self._commit.see(claim, files)
        return files

    def _outcome(self, place: Location, folder: Location, files: dict[str, int], reports: list[Written]) -> Outcome:
        options, tier = self._options, self._options.tier
        beside = options.before_commit(folder)
        identity = self._run.take_identity(place, folder)
        before = self._run.newest
        home = str(self._places.dir)
        if tier:  # the checkpoint belongs to the run in the durable folder
            identity = identity._replace(run=tier.run)
            before = before or tier.newest
            home = tier.home
        is_at_home = place == self._places.dir and not tier
        non_finite = {NonFinite(*each) for report in reports for each in report.non_finite}
        return Outcome(
            identity=identity,
            indexes=tuple(name for report in reports for name, _ in report.indexes),
            files=files,
            metrics=options.metrics,
            finiteness=finiteness(non_finite, before, options.is_partial, self._accepted, self._workspace),
            saved_for=saved_for(home),
            home=None if is_at_home else home,
            beside=beside,
        )

    def _remedy(self, error: OSError) -> _Step:
        """In this order: find room, start over without links, go on in the fallback, give up."""
        attempt = self._attempts[-1]
        fallback = self._places.fallback if len(self._attempts) == 1 else None
        may_try_again = not self._commit.may_have_happened
        if may_try_again and error.errno in OUT_OF_SPACE:
            if step := self._way_to_room(attempt, has_a_fallback=fallback is not None):
                return step
        if may_try_again and isinstance(error, PermissionError) and attempt.order and attempt.order.earlier:
            return self._start_over

        failure = self._explained(attempt, error)
        self._failures.append(failure)
        if may_try_again and fallback is not None:
            log.warning("%s Going on in %s.", failure, fallback)
            self._move_to(fallback)
            return self._next_round
        self._give_space_back(error)
        failure.args = (" ".join(map(str, self._failures)),)
        raise failure from error

    def _way_to_room(self, attempt: _Attempt, has_a_fallback: bool) -> _Step | None:
        """In this order: prune early, drop exports, wait, and where no fallback is left, delete the spared step."""
        if not attempt.has_made_room:
            return self._make_room
        if self._run.drop_an_export(attempt.place):
            return self._next_round
        if time.monotonic() < attempt.deadline:
            return self._wait
        if not has_a_fallback and self._resort_to_the_spared():
            return self._next_round
        return None

    def _start_over(self) -> Write:
        """Without the right to delete, a link to a damaged shard cannot make way. So it takes another folder."""
        attempt = self._attempts[-1]
        self._release()
        attempt.claim = attempt.order = attempt.stored = None
        attempt.may_link = False
        return self._next_round()

    def _make_room(self) -> Write:
        attempt = self._attempts[-1]
        attempt.has_made_room = True
        if attempt.claim and attempt.stored is not None:
            attempt.claim.remove_content(but=attempt.stored)
        self._run.make_room(attempt.place)
        return self._next_round()

    def _resort_to_the_spared(self) -> bool:
        """Returns whether that made room in one of the places, which is then the one to go on in."""
        for attempt in self._attempts:
            with suppress(OSError):
                if attempt.has_made_room and self._run.make_room(attempt.place, last_resort=True):
                    self._attempts.remove(attempt)
                    self._attempts.append(attempt)
                    return True
        return False

    def _wait(self) -> Wait:
        attempt = self._attempts[-1]
        if not attempt.delay:
            needed = byte_size(self._places.room(attempt.place, attempt.needed).needed)
            log.warning("Waiting up to %g s for %s of room in %s.", self._options.wait_for_space, needed, attempt.place)
        attempt.delay = min(attempt.delay * 2 or 0.1, 2)
        pause(max(0, min(attempt.delay, attempt.deadline - time.monotonic())))
        return Wait()

    def _explained(self, attempt: _Attempt, error: OSError) -> StorageError:
        facts = [
            self._places.room(attempt.place, attempt.needed).facts,
            "The new checkpoint may or may not have been committed."
            if self._commit.may_have_happened
            else "Nothing was committed.",
            self._last_good(),
        ]
        if isinstance(error, space.LooksFull):
            facts.append("If this mount reports its free space wrongly, pass check_space=False (--no-check-space).")
        return storage_error(f"save to {attempt.place}", error.errno, detail_of(error), " ".join(facts))

    def _last_good(self) -> str:
        good = self._run.last_good
        return f"The last good checkpoint is {good.location}." if good else "There is no earlier checkpoint."

    def _give_space_back(self, error: OSError) -> None:
        """Deletes what was written where room is short. Elsewhere the shards stay, for a repeated save to find."""
        if self._commit.may_have_happened:
            return
        needed = self._attempts[-1].needed
        for attempt in self._attempts:
            if attempt.claim and (error.errno in OUT_OF_SPACE or self._looks_short(attempt.claim.folder, needed)):
                with suppress(OSError):
                    attempt.claim.check()
                    attempt.claim.delete()


def _raise_failure(reports: list[Report]) -> None:
    """Raises one rank's failure, if any has failed: by preference one that waiting for room cannot cure."""
    failures = [(rank, report) for rank, report in enumerate(reports) if isinstance(report, Failed)]
    if failures:
        rank, failure = min(failures, key=lambda each: each[1].errno in OUT_OF_SPACE)
        raise OSError(failure.errno, failure.detail + (f", on rank {rank}" if len(reports) > 1 else ""))
