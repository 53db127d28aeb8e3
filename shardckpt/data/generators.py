"""The global random generators, as a batch sees them: whether one has moved has to be known in microseconds."""

import ctypes
import random
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch


class Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random.random.__self__  # type: ignore[attr-defined]
_TORCH = torch.default_generator  # and not torch.manual_seed, which would seed the GPUs too

GENERATORS = (
    Generator(random.getstate, random.setstate, random.seed),
    Generator(
        lambda: np.random.get_state(legacy=False),
        np.random.set_state,
        lambda seed: np.random.seed(divmod(seed, 1 << 32)),
    ),
    Generator(_TORCH.get_state, _TORCH.set_state, _TORCH.manual_seed),
)

Marks = tuple[object, ...]


def marks() -> Marks:
    """For each generator, a value that changes whenever its state does."""
    python = _fields_of(_PYTHON).raw, _PYTHON.gauss_next
    numpy = _fields_of(_NUMPY).raw, _fields_of(_NUMPY._bit_generator).raw
    return python, numpy, _TORCH.get_state().numpy().tobytes()


@lru_cache(maxsize=8)
def _fields_of(instance: object) -> Any:
    """A view of the object's memory, in which its state lies. Asking for that takes longer than a small batch."""
    header = object.__basicsize__
    return (ctypes.c_char * (type(instance).__basicsize__ - header)).from_address(id(instance) + header)


class States:
    """Those of the training loop, which a batch has to leave as they were. Only one that has moved is asked again."""

    def __init__(self) -> None:
        self._marks: Marks = (None,) * len(GENERATORS)
        self._states: list[Any] = [None] * len(GENERATORS)

    def take(self) -> Marks:
        if (now := marks()) != self._marks:
            for at in moved(self._marks, now):
                self._states[at] = GENERATORS[at].get_state()
            self._marks = now
        return now

    def put_back(self) -> None:
        for at in moved(self._marks, marks()):
            GENERATORS[at].set_state(self._states[at])


def moved(before: Marks, now: Marks) -> set[int]:
    """Their positions among GENERATORS."""
    return set() if now == before else {at for at, mark in enumerate(now) if mark != before[at]}
