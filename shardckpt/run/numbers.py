"""Checks the steps and counts that callers pass."""

import operator
from contextlib import suppress
from typing import Any

from shardckpt.errors import UsageError
from shardckpt.format import limits


def check_whole_number(name: str, value: object, allowed: range = range(1, limits.STEPS.stop)) -> None:
    if value is not None and (type(value) is not int or value not in allowed):
        raise UsageError(f"{name} must be a whole number of {allowed.start} or more, not {value!r}.")


def step_number(step: Any) -> int | None:
    """Takes NumPy's and torch's integers too."""
    if hasattr(step, "__index__") and not isinstance(step, bool):
        with suppress(TypeError):
            step = operator.index(step)
    check_whole_number("step", step, limits.STEPS)
    return step
