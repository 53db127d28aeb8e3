"""The first rank's decisions in a load: which checkpoint, whether it fits, and when all ranks fall back."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from shardckpt.errors import DamagedError, StorageError, UsageError
from shardckpt.format import names
from shardckpt.loading.choice import Choice
from shardckpt.loading.messages import (
    Check,
    Damaged,
    Loaded,
    LookAround,
    PassOn,
    Prepare,
    Prepared,
    Read,
    ReadTheRest,
    Restore,
    Share,
    Unlike,
)
from shardckpt.loading.mismatches import TOUCHED, require_fit
from shardckpt.loading.options import ReadOptions
from shardckpt.loading.plan.collectives import agreed_on
from shardckpt.loading.sharing.needs import circles_among
from shardckpt.ranks.team import Team
from shardckpt.run.folders import Committed, entries_of, path_below
from shardckpt.run.fresh import is_fresh
from shardckpt.storage.cancellation import pause
from shardckpt.storage.location import Location
from shardckpt.text import log


class Leader:
    def __init__(
        self, options: ReadOptions, team: Team, has_diverged: Callable[[Committed], bool] | None = None
    ) -> None:
        self._options, self._team, self._has_diverged = options, team, has_diverged
        self._is_shared = False
        self._touched = False
        self._order = Prepare(0, "", b"")

    def choose(self, _: object) -> Prepare | LookAround | None:
        """None where a resume finds that nothing was ever committed."""
        options = self._options
        self._choice = Choice(options.dir, options.fallback, options.step, self._has_diverged, options.local)
        self._deadline = time.monotonic() + self._team.patience
        if self._team.size > 1 and options.dir.is_mounted and not self._choice.run.folders:
            return LookAround()
        return self._begin()

    def look_around(self, _: LookAround) -> bool:
        """Each rank's part. The first may be on a new machine, and must not take the run for a new one."""
        dir = self._options.dir
        with suppress(OSError):
            return dir.is_on_a_local_disk and any(map(names.parse_folder, dir.names()))
        return False

    def confirm_nothing_is_there(self, see_a_run: list[bool]) -> Prepare | None:
        if any(see_a_run) and not see_a_run[0]:
            raise _unshared(self._options.dir, f"Rank {see_a_run.index(True)} has checkpoints there, and rank 0 none.")
        return self._begin()

    def _begin(self) -> Prepare | None:
        options = self._options
        if options.resuming and options.step is None and is_fresh(self._choice.run, options.physical):
            return None
        return self._offer()

    def judge(self, reports: list[Prepared | Damaged | Unlike]) -> Share | Check | Read | Prepare:
        if fallen_back := self._after_damage(reports):
            return fallen_back
        if unlike := [report for report in reports if isinstance(report, Unlike)]:
            self._choice.pass_over(self._folder, unlike[0].problem)
            return self._offer()
        return self._after_planning([report for report in reports if isinstance(report, Prepared)])

    def _after_planning(self, prepared: list[Prepared]) -> Share | Check | Read | Prepare:
        if found := {position for report in prepared for position in report.split_otherwise}:
            # All ranks have to take another layout's answer, or own values would set the new replicas apart.
            known = sorted(found.union(self._order.split_otherwise))
            self._order = replace(self._order, split_otherwise=known)
            return self._order
        require_fit(self._folder.location, prepared, self._options.strict, self._touched)
        if any(report.needs is not None for report in prepared):
            circles = circles_among([report.needs or {} for report in prepared])
            self._is_shared = bool(circles)
            return Share(circles)
        if any(report.is_to_be_checked for report in prepared):
            return Check()
        self._touched = True
        return Read(max(report.risk for report in prepared))

    def confirm(self, reports: list[Damaged | None]) -> PassOn | Restore | Prepare:
        if fallen_back := self._after_damage(reports):
            return fallen_back
        is_shared, self._is_shared = self._is_shared, False
        return PassOn() if is_shared else self._restore()

    def confirm_passing(self, problems: list[str | None]) -> ReadTheRest | Restore:
        if not any(problems):
            return self._restore()
        rank, problem = next((rank, problem) for rank, problem in enumerate(problems) if problem)
        log.warning(
            "Each rank reads all that it needs, since they cannot pass it to each other. Does GLOO_SOCKET_IFNAME name "
            "the network between them? Rank %d: %s",
            rank,
            problem,
        )
        return ReadTheRest()

    def _restore(self) -> Restore:
        return Restore(self._choice.damage, self._choice.remarks_on(self._folder))

    def conclude(self, reports: list[Prepared]) -> Loaded:
        """Judges again, since a module that adapts names says only as it loads which it has taken."""
        skipped = require_fit(self._folder.location, reports, self._options.strict, touched=True)
        return Loaded(skipped, agreed_on(offer for report in reports for offer in report.collectives))

    def _offer(self) -> Prepare:
        try:
            self._folder = folder = self._choice.current()
        except DamagedError as error:
            raise DamagedError(f"{error} {TOUCHED}" if self._touched else str(error)) from None
        if self._options.resuming and folder.step is None:
            raise UsageError(f"{folder.location} has no step to resume from. Save with step=, or use load().")
        try:
            manifest = folder.manifest_bytes()
        except DamagedError as error:
            self._choice.reject(folder, str(error))
            return self._offer()
        self._is_shared = False
        may_share = self._team.size > 1 and folder.location.is_worth_sharing
        self._order = Prepare(0, "", manifest, may_share=may_share, holders=folder.location.holders())
        if not self._choice.run.is_one_checkpoint:
            name = path_below(folder.place, folder.location)
            self._order = replace(self._order, place=self._options.places.index(folder.place), name=name)
        return self._order

    def _after_damage(self, reports: Sequence[object]) -> Prepare | None:
        """Where a rank has met damage: the checkpoint to try next, which is the same one if that rank merely lags."""
        for rank, report in enumerate(reports):
            if not isinstance(report, Damaged):
                continue
            if not (rank and report.is_unproven and _is_all_there(self._folder)):
                self._choice.reject(self._folder, report.problem)
            elif time.monotonic() > self._deadline:
                raise _unshared(self._options.dir, f"Rank {rank} does not see what rank 0 sees: {report.problem}")
            else:
                pause(0.2)
            return self._offer()
        return None


def _unshared(dir: Location, finding: str) -> StorageError:
    return StorageError(f"The ranks do not share {dir}. {finding} Use a shared filesystem, or pass NodeLocal(path).")


def _is_all_there(folder: Committed) -> bool:
    if folder.location.is_spread:  # where no view lags
        return False
    entries = entries_of(folder.location)
    with suppress(DamagedError):
        return all(name in entries and entries[name].size == size for name, size in folder.manifest().files.items())
    return False
