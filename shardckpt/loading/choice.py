"""Chooses the checkpoint to read, and the next one when that proves damaged."""

from shardckpt.errors import DamagedError, NotFoundError, ShardckptError
from shardckpt.run.folders import Committed
from shardckpt.run.listing import Run, one_checkpoint, undecided
from shardckpt.run.search import Search
from shardckpt.storage.location import Location

_RESCANS = 20


class Choice(Search[Committed]):
    """Follows a run's sequence numbers. Given a step or one checkpoint's folder, it offers only that checkpoint."""

    def __init__(self, location: Location, fallback: Location | None, step: int | None) -> None:
        self.run = Run(location, fallback)
        super().__init__(self.run.committed)
        self._fallback, self._step = fallback, step
        self._is_exact = step is not None or self.run.is_one_checkpoint
        self._rescans = 0

    def place_of(self, checkpoint: Committed) -> Location:
        return checkpoint.location

    @property
    def damage(self) -> list[str]:
        if self._is_exact:
            return super().damage
        return [*super().damage, *(str(folder.problem) for folder in self.run.without_manifest)]

    @property
    def is_first_run(self) -> bool:
        """Whether nothing was ever committed here."""
        run = self.run
        if run.committed or run.without_manifest or self._is_exact:
            return False
        return not run.other_checkpoints()

    def current(self) -> Committed:
        if self._is_exact and self.rejected:
            raise self.nothing_left()
        if self._is_exact:
            return one_checkpoint(self.run, self._step)
        folder = super().current()
        if reason := self.run.rivals(folder, None):
            raise undecided(self.run, reason)
        return folder

    def nothing_left(self) -> ShardckptError:
        if not self.damage:
            return self.run.not_found()
        which = "The checkpoint is damaged" if self._is_exact else f"No checkpoint in {self.run.location} is intact"
        return DamagedError(
            f"{which}: {' '.join(self.damage[:8])} `shardckpt verify` lists the damage, and "
            "read(..., skip_damaged=True) returns what is left."
        )

    def reject(self, checkpoint: Committed, problem: str) -> None:
        if checkpoint.is_still_there():
            super().reject(checkpoint, problem)
            checkpoint.note_damage(True)
            return
        # It was pruned while it was being read, so a newer one has probably taken its place.
        self._rescans += 1
        if self._rescans > _RESCANS or self.run.is_one_checkpoint:
            raise NotFoundError(f"{checkpoint.location} was deleted while it was being read. Pin it, or raise keep=.")
        self.run = Run(self.run.location, self._fallback)
        self.newest_first = self.run.committed
