"""Finds the pieces of a shard that hold NaN or Inf. It looks at every element."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from shardckpt.format.manifest import Use

_STEP_BYTES = 4 << 20  # the second pass over a step finds it in the CPU's cache


class NonFinite(NamedTuple):
    name: str
    use: int
    has_nan: bool


class Stretch(NamedTuple):
    """Where a piece lies in a shard."""

    name: str
    use: Use
    dtype: str
    start: int
    stop: int


class _Format(NamedTuple):
    """A float's bits as integers. Complex ones are pairs of floats."""

    width: int
    largest: int  # the largest magnitude that is finite
    has_infinity: bool = True  # which is then the next

    @property
    def sign(self) -> int:
        return 1 << 8 * self.width - 1

    def largest_in(self, data: memoryview) -> int:
        """The positive ones are largest as signed integers, and the negative ones as unsigned."""
        signed: Any = np.frombuffer(data, f"<i{self.width}")
        return max(int(signed.max()), int(signed.view(f"<u{self.width}").max()) - self.sign)


_HALF, _SINGLE, _DOUBLE = _Format(2, 0x7BFF), _Format(4, 0x7F7F_FFFF), _Format(8, (0x7FF0 << 48) - 1)
_FORMATS = {
    **dict.fromkeys(("float16", "complex32"), _HALF),
    **dict.fromkeys(("float32", "complex64"), _SINGLE),
    **dict.fromkeys(("float64", "complex128"), _DOUBLE),
    **dict.fromkeys(("bfloat16", "bcomplex32"), _Format(2, 0x7F7F)),
    "float8_e5m2": _Format(1, 0x7B),
    "float8_e4m3fn": _Format(1, 0x7E, has_infinity=False),
}
_ONLY_NAN = {"float8_e4m3fnuz": 0x80, "float8_e5m2fnuz": 0x80, "float8_e8m0fnu": 0xFF}  # one byte stands for it


class Scan:
    """Neighbours of one dtype are looked at together, so that many small pieces cost no more than one large."""

    def __init__(self, stretches: Iterable[Stretch]) -> None:
        by_dtype = (list(run) for _, run in groupby(stretches, attrgetter("dtype")))
        self._runs = [run for run in by_dtype if run[0].dtype in _FORMATS or run[0].dtype in _ONLY_NAN]

    def findings(self, shard: memoryview) -> Iterator[NonFinite]:
        for run in self._runs:
            if _holds_nan(run[0].dtype, shard[run[0].start : run[-1].stop]) is None:
                continue
            for name, use, dtype, start, stop in run:
                if (has_nan := _holds_nan(dtype, shard[start:stop])) is not None:
                    yield NonFinite(name, int(use), has_nan)


def _holds_nan(dtype: str, data: memoryview) -> bool | None:
    """None where all is finite, and False where there is only Inf."""
    steps = (data[start : start + _STEP_BYTES] for start in range(0, len(data), _STEP_BYTES))
    if dtype in _ONLY_NAN:
        return any((np.frombuffer(step, np.uint8) == _ONLY_NAN[dtype]).any() for step in steps) or None
    form = _FORMATS[dtype]
    excess = max(map(form.largest_in, steps)) - form.largest
    return None if excess <= 0 else excess > 1 or not form.has_infinity
