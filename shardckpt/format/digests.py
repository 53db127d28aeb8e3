"""XXH3-128, which guards against accidents and not against forgery."""

import xxhash

ALGORITHM = "xxh3-128"
DIGEST_BYTES = 16


hasher = xxhash.xxh3_128


def digest(*parts: bytes | bytearray | memoryview) -> bytes:
    # update() releases the GIL in every xxhash version; the one-shot functions do not.
    state = hasher()
    for part in parts:
        state.update(part)
    return state.digest()
