"""XXH3-128, which guards against accidents and not against forgery."""

from collections.abc import Iterable

import xxhash

ALGORITHM = "xxh3-128"
DIGEST_BYTES = 16
new_hash = xxhash.xxh3_128


def digest(*parts: bytes | bytearray | memoryview) -> bytes:
    return digest_of_each(parts)


def digest_of_each(parts: Iterable[bytes | bytearray | memoryview]) -> bytes:
    """Of the parts one after another."""
    # update() releases the GIL in every xxhash version; the one-shot functions do not.
    state = new_hash()
    for part in parts:
        state.update(part)
    return state.digest()


class ChunkHashes:
    """Hashes consecutive chunks, whose bytes come in parts of any size. `found` has a digest for each whole one."""

    def __init__(self, lengths: Iterable[int]) -> None:
        self.found: list[bytes] = []
        self._lengths, self._state = iter(lengths), new_hash()
        self._left = next(self._lengths, 0)

    def take(self, part: memoryview) -> None:
        state, left = self._state, self._left
        while 0 < left <= len(part):
            state.update(part[:left])
            self.found.append(state.digest())
            state.reset()
            part, left = part[left:], next(self._lengths, 0)
        if left and part:
            state.update(part)
            left -= len(part)
        self._left = left
