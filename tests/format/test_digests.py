import random
from itertools import accumulate, pairwise

import pytest

from shardckpt.format.digests import ChunkHashes, digest


@pytest.mark.parametrize("seed", range(20))
def test_only_whole_chunks_get_a_digest_however_their_bytes_are_cut(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 9) for _ in range(6)]
    data = memoryview(rng.randbytes(sum(lengths) + rng.randint(-9, 3)))
    hashes = ChunkHashes(lengths)
    for start, stop in pairwise([0, *sorted(rng.choices(range(len(data)), k=5)), len(data)]):
        hashes.take(data[start:stop])
    chunks = pairwise(accumulate(lengths, initial=0))
    assert hashes.found == [digest(data[start:stop]) for start, stop in chunks if stop <= len(data)]
