"""The global random generators, as a batch sees them: whether one has moved has to be known in microseconds."""

import ctypes
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


class Generator(NamedTuple):
    mark: Callable[[], object]  # changes whenever the state does
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


def _fields_of(instance: object) -> bytes:
    """Python's and NumPy's generators have their state in the object. Asking for it takes as long as a small batch."""
    header = object.__basicsize__
    return ctypes.string_at(id(instance) + header, type(instance).__basicsize__ - header)


_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random.random.__self__  # type: ignore[attr-defined]
_TORCH = torch.default_generator  # and not torch.manual_seed, which would seed the GPUs too

GENERATORS = (
    Generator(lambda: (_fields_of(_PYTHON), _PYTHON.gauss_next), random.getstate, random.setstate, random.seed),
    Generator(
        lambda: (_fields_of(_NUMPY), _fields_of(_NUMPY._bit_generator)),
        lambda: np.random.get_state(legacy=False),
        np.random.set_state,
        lambda seed: np.random.seed(divmod(seed, 1 << 32)),
    ),
    Generator(lambda: _TORCH.get_state().numpy().tobytes(), _TORCH.get_state, _TORCH.set_state, _TORCH.manual_seed),
)


def marks() -> list[object]:
    return [generator.mark() for generator in GENERATORS]


class States:
    """Those of the training loop, which a batch has to leave as they were. Only one that has moved is asked again."""

    def __init__(self) -> None:
        self._known: list[tuple[object, Any]] = [(None, None)] * len(GENERATORS)

    def take(self) -> list[object]:
        now = marks()
        for at, mark in enumerate(now):
            if mark != self._known[at][0]:
                self._known[at] = mark, GENERATORS[at].get_state()
        return now

    def put_back(self) -> None:
        for generator, (mark, state) in zip(GENERATORS, self._known, strict=True):
            if generator.mark() != mark:
                generator.set_state(state)
