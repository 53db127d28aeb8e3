"""The search for the newest checkpoint that is intact, in whatever order a folder's checkpoints have."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from shardckpt.errors import DamagedError, ShardckptError
from shardckpt.text import log

C = TypeVar("C")
T = TypeVar("T")


class Search(Generic[C]):
    """Offers the checkpoints in turn, until one is not rejected as damaged."""

    def __init__(self, newest_first: Sequence[C]) -> None:
        self.newest_first = newest_first
        self.rejected: dict[object, str] = {}  # the problem, by place

    def place_of(self, checkpoint: C) -> object:
        return checkpoint

    @property
    def damage(self) -> list[str]:
        """Why checkpoints have been passed over."""
        return list(self.rejected.values())

    def current(self) -> C:
        for checkpoint in self.newest_first:
            if self.place_of(checkpoint) not in self.rejected:
                return checkpoint
        raise self.nothing_left()

    def nothing_left(self) -> ShardckptError:
        return DamagedError(f"There is no intact checkpoint to resume from: {' '.join(self.damage[:8])}")

    def reject(self, checkpoint: C, problem: str) -> None:
        self.rejected[self.place_of(checkpoint)] = problem

    def first_intact(self, use: Callable[[C], T]) -> T:
        """What `use` gives for the first checkpoint on which it raises no DamagedError."""
        while True:
            checkpoint = self.current()
            try:
                result = use(checkpoint)
            except DamagedError as error:
                self.reject(checkpoint, str(error))
            else:
                warn_of_fallback(self.place_of(checkpoint), self.damage)
                return result


def warn_of_fallback(used: object, damage: Sequence[str]) -> None:
    if damage:
        log.warning("Using %s, and passing over damage: %s", used, " ".join(damage[:8]))
