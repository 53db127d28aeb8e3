"""Chooses the checkpoint to read, and the next one when that proves damaged."""

from collections.abc import Callable
from typing import TypeVar

from shardckpt.errors import DamagedError, NotFoundError
from shardckpt.run.folders import Committed
from shardckpt.run.listing import Run, one_checkpoint, undecided
from shardckpt.storage.location import Location
from shardckpt.text import log

T = TypeVar("T")
_RESCANS = 20


class Choice:
    def __init__(self, location: Location, fallback: Location | None, step: int | None) -> None:
        self.run = Run(location, fallback)
        self._fallback, self._step = fallback, step
        self._is_exact = step is not None or self.run.is_one_checkpoint
        self._rejected: dict[Location, str] = {}
        self._rescans = 0

    @property
    def damage(self) -> list[str]:
        unreadable = [] if self._is_exact else [str(folder.problem) for folder in self.run.without_manifest]
        return [*self._rejected.values(), *unreadable]

    @property
    def is_first_run(self) -> bool:
        """Whether nothing was ever committed here."""
        run = self.run
        if run.committed or run.without_manifest or self._is_exact:
            return False
        return not run.other_checkpoints()

    def current(self) -> Committed:
        if self._is_exact and not self._rejected:
            return one_checkpoint(self.run, self._step)
        for folder in [] if self._is_exact else self.run.committed:
            if folder.location not in self._rejected:
                if reason := self.run.rivals(folder, None):
                    raise undecided(self.run, reason)
                return folder
        if not self.damage:
            raise self.run.not_found()
        which = "The checkpoint is damaged" if self._is_exact else f"No checkpoint in {self.run.location} is intact"
        raise DamagedError(
            f"{which}: {' '.join(self.damage[:8])} `shardckpt verify` lists the damage, and "
            "read(..., skip_damaged=True) returns what is left."
        )

    def reject(self, folder: Committed, problem: str) -> None:
        if folder.is_still_there():
            self._rejected[folder.location] = problem
            folder.note_damage(True)
            return
        # Pruned under this reader's feet, so a newer one has probably taken its place.
        self._rescans += 1
        if self._rescans > _RESCANS or self.run.is_one_checkpoint:
            raise NotFoundError(f"{folder.location} was deleted while it was being read. Pin it, or raise keep=.")
        self.run = Run(self.run.location, self._fallback)

    def first_intact(self, use: Callable[[Committed], T]) -> T:
        while True:
            folder = self.current()
            try:
                result = use(folder)
            except DamagedError as error:
                self.reject(folder, str(error))
            else:
                warn_of_fallback(folder.location, self.damage)
                return result


def warn_of_fallback(used: Location, damage: list[str]) -> None:
    if damage:
        log.warning("Using %s, and passing over damage: %s", used, " ".join(damage[:8]))
