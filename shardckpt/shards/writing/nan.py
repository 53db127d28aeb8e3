"""Looks for NaN in a sample of a shard. A run that diverges soon has it nearly everywhere."""

from collections.abc import Iterable
from typing import Any

import numpy as np

_ELEMENTS_PER_PIECE = 32
# The unsigned type of a float's bits, and the largest magnitude that is a number. Complex ones are pairs of floats.
_FORMATS: dict[str, tuple[Any, int]] = {
    "float16": (np.uint16, 0x7C00),
    "bfloat16": (np.uint16, 0x7F80),
    "float32": (np.uint32, 0x7F80_0000),
    "complex64": (np.uint32, 0x7F80_0000),
    "float64": (np.uint64, 0x7FF0 << 48),
    "complex128": (np.uint64, 0x7FF0 << 48),
    "float8_e4m3fn": (np.uint8, 0x7E),
    "float8_e5m2": (np.uint8, 0x7C),
}


class NanSample:
    def __init__(self, pieces: Iterable[tuple[str, str, int, int]]) -> None:
        """Each piece is a name, a dtype, and its start and length in the shard."""
        by_dtype: dict[str, list[tuple[str, int, int]]] = {}
        for name, dtype, start, length in pieces:
            if dtype in _FORMATS:
                by_dtype.setdefault(dtype, []).append((name, start, length))
        self._groups = []
        for dtype, members in by_dtype.items():
            bits, infinity = _FORMATS[dtype]
            names, starts, lengths = zip(*members, strict=True)
            first, count = (np.array(column)[:, None] // np.dtype(bits).itemsize for column in (starts, lengths))
            places = first + (count - 1) * np.arange(_ELEMENTS_PER_PIECE) // (_ELEMENTS_PER_PIECE - 1)
            self._groups.append((bits, bits(infinity), names, places.astype(np.int32)))

    def names_in(self, shard: memoryview) -> tuple[str, ...]:
        found = []
        for bits, infinity, names, places in self._groups:
            words = np.frombuffer(shard, bits, len(shard) // np.dtype(bits).itemsize)
            magnitudes = words[places] & bits(np.iinfo(bits).max >> 1)
            found += [names[at] for at in np.flatnonzero((magnitudes > infinity).any(1))]
        return tuple(found)
