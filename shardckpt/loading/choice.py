"""Chooses the checkpoint to read, and the next one when that proves damaged."""

from collections.abc import Callable

from shardckpt.errors import DamagedError, ShardckptError
from shardckpt.format.manifest import SALVAGED
from shardckpt.run.divergence import going_back, turned_in
from shardckpt.run.folders import PARTS_ADVICE, Committed
from shardckpt.run.listing import Run
from shardckpt.run.scanning import RESCANS
from shardckpt.run.search import Search
from shardckpt.run.selectors import Selector, deleted_meanwhile, one_checkpoint, refuse_unreadable, require_newest
from shardckpt.run.tiers import Tiers
from shardckpt.run.trainer.output import run_at
from shardckpt.storage.location import Location


class Choice(Search[Committed]):
    """Follows a run's sequence numbers. Given a step or one checkpoint's folder, it offers only that checkpoint.

    With `has_diverged`, it offers the checkpoints of which that is true only after all others.
    """

    def __init__(
        self,
        location: Location,
        fallback: Location | None,
        step: Selector,
        has_diverged: Callable[[Committed], bool] | None = None,
        local: Location | None = None,
    ) -> None:
        self._location, self._fallback, self._local, self._step = location, fallback, local, step
        self.run = self._list()
        super().__init__(self.run.committed)
        self._is_exact = step is not None or self.run.is_one_checkpoint
        self._rescans = 0
        self._has_diverged = has_diverged
        self._diverged: list[Committed] = []  # those that the last offer has passed over

    def _list(self) -> Run:
        if self._local:
            return Tiers(self._location, self._fallback, self._local)
        return run_at(self._location, self._fallback, closely=False)

    def place_of(self, checkpoint: Committed) -> Location:
        return checkpoint.location

    @property
    def damage(self) -> list[str]:
        if self._is_exact:
            return super().damage
        return [*super().damage, *(str(folder.problem) for folder in self.run.without_manifest)]

    def current(self) -> Committed:
        while (folder := self._next()).location.is_spread and folder.parts.lacking:
            self.pass_over(folder, folder.parts.lacking)
        return folder

    def _next(self) -> Committed:
        if self._is_exact:
            named = one_checkpoint(self.run, self._step)
            for folder in (named, *self.run.stand_ins(named)):
                if folder.location not in self.rejected:
                    return folder
            raise self.nothing_left()
        refuse_unreadable(self.run.unreadable)
        folder = self._newest_finite() or super().current()
        require_newest(self.run, folder, self.run.committed)
        return folder

    def _newest_finite(self) -> Committed | None:
        self._diverged = []
        for folder in self.newest_first if self._has_diverged else ():
            if folder.location in self.rejected:
                continue
            if not (folder.summary.nan and self._has_diverged and self._has_diverged(folder)):
                return folder
            self._diverged.append(folder)
        least = min(self._diverged, key=lambda folder: folder.summary.turned_count, default=None)
        self._diverged = self._diverged[: self._diverged.index(least)] if least else []
        return least

    def remarks_on(self, chosen: Committed) -> list[str]:
        """What the caller should know of the checkpoint that it is getting."""
        remarks = (
            self._remark_on_a_higher_step(chosen),
            _remark_on_salvage(chosen),
            self._remark_on_nan(chosen),
            self._remark_on_a_foreign_one(chosen),
        )
        return [remark for remark in remarks if remark]

    def _remark_on_a_higher_step(self, chosen: Committed) -> str | None:
        passed = [folder.step for folder in self._rejected_folders() if folder.step is not None]
        if not passed or chosen.step is None or chosen.step <= passed[0]:
            return None
        return (
            f"Falling back has gone up from step {passed[0]} to step {chosen.step}: {chosen.location} was saved "
            "earlier, probably before the job was started again from a lower step."
        )

    def _remark_on_nan(self, chosen: Committed) -> str | None:
        if self._diverged:
            return going_back(self._diverged[0], chosen)
        if not chosen.summary.nan:
            return None
        older = (f for f in self.run.committed if f.sequence < chosen.sequence and not (f.problem or f.summary.nan))
        good = next(older, None)
        advice = f" The last good one is of step {good.step}: {good.location}." if good else ""
        return f"{chosen.location} was saved with NaN or Inf in {turned_in(chosen)}.{advice}"

    def _remark_on_a_foreign_one(self, chosen: Committed) -> str | None:
        if self._is_exact:
            return None
        for other in self.run.foreign:
            is_ahead = other.summary.run == chosen.summary.run and other.sequence > chosen.sequence
            if is_ahead and other.summary.home:
                return f"{other.location} is not used, since it was saved for the run in {other.summary.home}."
        return None

    def _rejected_folders(self) -> list[Committed]:
        return [folder for folder in self.run.committed if folder.location in self.rejected]

    def nothing_left(self) -> ShardckptError:
        if not self.damage:
            return self.run.not_found()
        damage = " ".join(self.damage[:8])
        if self.rejected and all(folder.parts.lacking for folder in self._rejected_folders()):
            return DamagedError(f"No checkpoint is complete here. {damage} {PARTS_ADVICE}")
        which = "The checkpoint is damaged" if self._is_exact else f"No checkpoint in {self.run.location} is intact"
        return DamagedError(
            f"{which}: {damage} `shardckpt verify` lists the damage, and "
            "read(..., skip_damaged=True) returns what is left."
        )

    def pass_over(self, checkpoint: Committed, reason: str) -> None:
        """Unlike `reject`, it leaves no note of damage."""
        super().reject(checkpoint, reason)

    def reject(self, checkpoint: Committed, problem: str) -> None:
        if checkpoint.parts.lacking:  # what is there may well be intact
            return self.pass_over(checkpoint, checkpoint.parts.lacking)
        if checkpoint.is_still_there():
            super().reject(checkpoint, problem)
            checkpoint.note_damage(True)
            return
        # It was pruned while it was being read, so a newer one has probably taken its place.
        self._rescans += 1
        if self._rescans > RESCANS or self.run.is_one_checkpoint:
            raise deleted_meanwhile(checkpoint)
        self.run = self._list()
        self.newest_first = self.run.committed


def _remark_on_salvage(chosen: Committed) -> str | None:
    if chosen.summary.partial != SALVAGED:
        return None
    return f"{chosen.location} was salvaged from a damaged file, so part of its state is missing."
