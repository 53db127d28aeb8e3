"""Lossless compression of one chunk: byte planes, each under zstd where that shrinks it."""

import threading
from collections.abc import Sequence

import numpy as np
import zstandard

_SAMPLE_BYTES = 4096
_WORTHWHILE = 0.97
# Exponent bytes shrink by entropy coding alone. Looking for short matches costs time and makes them larger.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, hash_log=6, min_match=7)
_contexts = threading.local()


def compress(chunk: memoryview, width: int) -> list[bytes]:
    """The stored form of each plane. A plane is raw exactly when it has its full size."""
    if not hasattr(_contexts, "compressor"):
        _contexts.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
    squeeze = _contexts.compressor.compress
    columns = np.frombuffer(chunk, np.uint8).reshape(-1, width)
    stored = []
    for byte in range(width):
        plane = np.ascontiguousarray(columns[:, byte])
        sample = plane[:: max(1, len(plane) // _SAMPLE_BYTES) | 1].tobytes()
        packed = squeeze(plane.data) if len(squeeze(sample)) < _WORTHWHILE * len(sample) else None
        stored.append(packed if packed and len(packed) < len(plane) else plane.tobytes())
    return stored


def decompress(stored: memoryview, sizes: Sequence[int], out: memoryview) -> None:
    if not hasattr(_contexts, "decompressor"):
        _contexts.decompressor = zstandard.ZstdDecompressor()
    columns = np.frombuffer(out, np.uint8).reshape(-1, len(sizes))
    start = 0
    for byte, size in enumerate(sizes):
        plane: memoryview | bytes = stored[start : start + size]
        if size < len(columns):
            if zstandard.frame_content_size(plane) != len(columns):
                raise ValueError("a compressed plane has the wrong size")
            plane = _contexts.decompressor.decompress(plane)
        columns[:, byte] = np.frombuffer(plane, np.uint8)
        start += size
