"""Which samples each rank gets, and making them with random numbers that depend on nothing but the sample."""

import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from shardckpt.format.digests import digest


class Position(NamedTuple):
    seed: int
    epoch: int
    samples: int  # of this epoch that have been handed out, by all ranks together


class Order(NamedTuple):
    """One rank's batch, before it is made."""

    seed: int
    epoch: int
    indices: list[int]


class Orders:
    """This rank's part of each global batch, from `start` to the end of its epoch."""

    def __init__(self, batch_size: int, shuffle: bool, drop_last: bool, rank: int, ranks: int) -> None:
        self.global_size = batch_size * ranks
        self.start, self.length = Position(0, 0, 0), 0
        self._shuffle, self._drop_last, self._rank, self._ranks = shuffle, drop_last, rank, ranks

    def starts(self, samples: int, length: int) -> range:
        """Where each global batch after the first `samples` begins."""
        return range(samples, length - self.global_size + 1 if self._drop_last else length, self.global_size)

    def __iter__(self) -> Iterator[Order]:
        seed, epoch, samples = self.start
        order = torch.arange(self.length, device="cpu")
        if self._shuffle:
            order = torch.randperm(
                self.length, generator=torch.Generator().manual_seed(_mix(seed, epoch)), device="cpu"
            )
        for start in self.starts(samples, self.length):
            batch = order[start : start + self.global_size]
            own = batch.tensor_split(self._ranks)[self._rank].tolist()
            # A rank without a batch would leave the others waiting for its gradients.
            yield Order(seed, epoch, own or [int(batch[self._rank % len(batch)])])


class BatchMaker:
    """The dataset as a worker sees it. Its attributes are those of the user's, for the sake of worker_init_fn."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        vars(self).update(_dataset=dataset, _collate=collate)

    def __getitem__(self, order: Order) -> Any:
        seed, epoch, indices = order

        def make() -> Any:
            samples = []
            for index in indices:
                _seed_generators(_mix(seed, epoch, index))
                samples.append(self._dataset[index])
            return self._collate(samples)

        return _with_own_generators(make)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def as_it_is(batch: Any) -> Any:
    return batch


def _mix(*numbers: int) -> int:
    return int.from_bytes(digest(repr(numbers).encode())[:8], "little")


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 1 << 32))
    torch.default_generator.manual_seed(seed)  # not torch.manual_seed, which would seed the GPUs too


def _with_own_generators(work: Callable[[], Any]) -> Any:
    """Without workers, batches are made in the training loop's own process."""
    python, numpy, pytorch = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()

    def put_back() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)

    try:
        result = work()
        put_back()  # not in a `finally`, which Ctrl-C could end half way
    except BaseException:
        put_back()
        raise
    return result
