"""What `every=` says."""

import math
from datetime import timedelta
from typing import NamedTuple

from shardckpt.api.checkpointer.durations import seconds_in


class Every(NamedTuple):
    steps: int | None
    seconds: float | None  # None to find it from the time that saves block, and infinite where saves go by steps

    @classmethod
    def of(cls, given: int | str | timedelta, name: str) -> "Every":
        if isinstance(given, int):
            return cls(given, math.inf)
        return cls(None, None if given == "auto" else seconds_in(given, name))

    def is_between(self, before: int, step: int) -> bool:
        return self.steps is not None and step // self.steps > before // self.steps
