"""Which samples each rank gets, in which order."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from shardckpt.format.digests import digest

MOST_LISTED = 1 << 22  # a longer epoch's order is computed as it goes
_BLOCK = 1 << 14  # positions at a time
_ROUNDS = 8

Indices = np.ndarray[Any, np.dtype[Any]]


class Position(NamedTuple):
    epoch: int
    samples: int  # of this epoch that have been handed out, by all ranks together
    length: int  # of the dataset when this epoch began


class Order(NamedTuple):
    """One rank's batch, before it is made."""

    seed: int
    epoch: int
    indices: list[int]


class Orders:
    """This rank's part of each global batch, from `start` to the end of its epoch."""

    def __init__(self, batch_size: int, shuffle: bool, drop_last: bool, rank: int, ranks: int) -> None:
        self.global_size = batch_size * ranks
        self.seed, self.start, self.most_listed = 0, Position(0, 0, 0), MOST_LISTED
        self._shuffle, self._drop_last, self._rank, self._ranks = shuffle, drop_last, rank, ranks

    def starts(self, samples: int, length: int) -> range:
        """Where each global batch after the first `samples` begins."""
        return range(samples, length - self.global_size + 1 if self._drop_last else length, self.global_size)

    def __iter__(self) -> Iterator[Order]:
        seed, size = self.seed, self.global_size
        epoch, samples, length = self.start
        sample_at = self._permutation(mix(seed, epoch), length)
        starts = self.starts(samples, length)
        batches = max(1, _BLOCK // size)
        for first in starts[::batches]:
            block = sample_at(np.arange(first, min(first + batches * size, length), dtype=np.uint64)).tolist()
            for start in range(0, min(len(block), starts.stop - first), size):
                yield Order(seed, epoch, self._share_of(block[start : start + size]))

    def _share_of(self, batch: list[int]) -> list[int]:
        if self._ranks == 1:
            return batch
        each, spare = divmod(len(batch), self._ranks)
        start = self._rank * each + min(self._rank, spare)
        # A rank without a batch would leave the others waiting for its gradients.
        return batch[start : start + each + (self._rank < spare)] or [batch[self._rank % len(batch)]]

    def _permutation(self, key: int, length: int) -> Callable[[Indices], Indices]:
        if not self._shuffle:
            return np.asarray
        if length > self.most_listed:
            return partial(_shuffled, key, length)
        return torch.randperm(length, generator=torch.Generator().manual_seed(key), device="cpu").numpy().__getitem__


def mix(*numbers: int) -> int:
    return int.from_bytes(digest(repr(numbers).encode())[:8], "little")


def _shuffled(key: int, length: int, positions: Indices) -> Indices:
    """A Feistel network permutes a power of four. What lands past the end goes through it again."""
    half = np.uint64(((length - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << int(half)) - 1)
    keys = [np.uint64(mix(key, number)) for number in range(_ROUNDS)]

    indices, outside = positions.copy(), np.arange(len(positions))
    while len(outside):
        left, right = indices[outside] >> half, indices[outside] & mask
        for round_key in keys:
            left, right = right, left ^ (_scrambled(right + round_key) & mask)
        indices[outside] = (left << half) | right
        outside = outside[indices[outside] >= length]
    return indices


def _scrambled(values: Indices) -> Indices:
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
