"""Lossless compression of one chunk: byte planes, each under zstd where that shrinks it."""

import threading
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import zstandard
from numpy.typing import NDArray

_SAMPLE_BYTES = 4096
_WORTHWHILE = 0.97
# Exponent bytes shrink by entropy coding alone. Looking for short matches costs time and makes them larger.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, hash_log=6, min_match=7)
_WORDS = {2: "<u2", 4: "<u4"}
_contexts = threading.local()
Plane = NDArray[np.uint8]


def compress(chunk: memoryview, width: int) -> list[bytes | memoryview]:
    """The stored form of each plane. A plane is raw exactly when it has its full size."""
    if not hasattr(_contexts, "compressor"):
        _contexts.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
    squeeze = _contexts.compressor.compress
    stored = []
    for plane in _split(chunk, width):
        sample = plane[:: max(1, len(plane) // _SAMPLE_BYTES) | 1].tobytes()
        packed = squeeze(plane.data) if len(squeeze(sample)) < _WORTHWHILE * len(sample) else None
        stored.append(packed if packed and len(packed) < len(plane) else plane.data)
    return stored


def _split(chunk: memoryview, width: int) -> list[Plane]:
    """Copies of each element's first byte, of its second, and so on. Shifts and casts are quicker than strides."""
    if width not in _WORDS:
        return [column.copy() for column in np.frombuffer(chunk, np.uint8).reshape(-1, width).T]
    words = np.frombuffer(chunk, _WORDS[width])
    planes = np.empty((width, len(words)), np.uint8)
    np.copyto(planes[0], words, casting="unsafe")
    for byte in range(1, width):
        np.right_shift(words, 8 * byte, out=planes[byte], casting="unsafe")
    return list(planes)


def decompress(stored: memoryview, sizes: Sequence[int], out: memoryview) -> None:
    if not hasattr(_contexts, "decompressor"):
        _contexts.decompressor = zstandard.ZstdDecompressor()
    length, planes = len(out) // len(sizes), []
    for start, stop in pairwise(accumulate(sizes, initial=0)):
        plane: memoryview | bytes = stored[start:stop]
        if stop - start < length:
            if zstandard.frame_content_size(plane) != length:
                raise ValueError("a compressed plane has the wrong size")
            plane = _contexts.decompressor.decompress(plane)
        planes.append(np.frombuffer(plane, np.uint8))
    _join(planes, out)


def _join(planes: list[Plane], out: memoryview) -> None:
    if len(planes) not in _WORDS:
        np.stack(planes, axis=1, out=np.frombuffer(out, np.uint8).reshape(-1, len(planes)))
        return
    words = np.frombuffer(out, _WORDS[len(planes)])
    words[:] = planes[-1]
    for plane in reversed(planes[:-1]):
        words <<= 8
        words |= plane
