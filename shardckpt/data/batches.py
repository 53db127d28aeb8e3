"""Makes a batch, with random numbers that depend on nothing but its samples.

Seeding costs more than a small sample does. So a batch is first made as torch makes it. Only where that has moved a
generator is it made again, and from then on that generator is seeded. Where none is drawn, both ways agree.
"""

from collections.abc import Callable, Iterable
from typing import Any

from shardckpt.data.generators import GENERATORS, Marks, States, marks, moved
from shardckpt.data.order import Order, mix


class _Maker:
    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self.dataset, self._collate = dataset, collate
        self._states = States()
        # Both are positions among GENERATORS.
        self._for_samples: set[int] = set()
        self._for_collating: set[int] = set()
        self._has_made_one = False
        self._fetches_lists = True  # __getitems__ may also give a batch that is collated already

    def make(self, order: Order) -> Any:
        before = self._states.take()
        try:
            batch = self._made(order, before)
            if self._for_samples or self._for_collating:
                self._states.put_back()  # not in a `finally`, which Ctrl-C could end half way
        except BaseException:
            self._states.put_back()
            raise
        return batch

    def _made(self, order: Order, before: Marks) -> Any:
        seed, epoch, indices = order
        while True:
            samples = self._seeded_samples(order) if self._for_samples else self._samples(indices)
            # Otherwise one look, after collating, is enough to show that nothing was drawn.
            is_in_question = self._for_collating or self._for_samples or not self._has_made_one
            if is_in_question and (drawn := moved(before, marks()) - self._for_samples):
                self._for_samples |= drawn
                self._fetches_lists = isinstance(samples, list) and len(samples) == len(indices)
            else:
                if only_collating := self._for_collating - self._for_samples:
                    _seed(only_collating, seed, epoch, indices[-1])
                batch = self._collated(samples, order)
                if not (drawn := moved(before, marks()) - self._for_samples - self._for_collating):
                    self._has_made_one = True
                    return batch
                self._for_collating |= drawn
            self._states.put_back()

    def _collated(self, samples: Any, order: Order) -> Any:
        try:
            return self._collate(samples)
        except Exception:
            if not (self._for_samples and self._fetches_lists and hasattr(self.dataset, "__getitems__")):
                raise
        # They were fetched one by one, and __getitems__ may be what pads them to one length.
        return self._collate(self._seeded_together(order))

    def _seeded_together(self, order: Order) -> Any:
        seed, epoch, indices = order
        _seed(self._for_samples, seed, epoch, *indices)
        return self._samples(indices)

    def _samples(self, indices: list[int]) -> Any:
        if fetch := getattr(self.dataset, "__getitems__", None):
            return fetch(indices)
        dataset = self.dataset
        return [dataset[index] for index in indices]

    def _seeded_samples(self, order: Order) -> Any:
        if not self._fetches_lists:
            return self._seeded_together(order)
        seed, epoch, indices = order
        samples, seeders = [], [GENERATORS[at].seed for at in self._for_samples]
        fetch = getattr(self.dataset, "__getitems__", None)
        for index in indices:
            own_seed = mix(seed, epoch, index)
            for seeder in seeders:
                seeder(own_seed)
            samples.append(fetch([index])[0] if fetch else self.dataset[index])
        return samples


def _seed(generators: Iterable[int], *numbers: int) -> None:
    seed = mix(*numbers)
    for at in generators:
        GENERATORS[at].seed(seed)


class BatchMaker:
    """The dataset as a worker sees it. Its attributes are those of the user's, for the sake of worker_init_fn."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        vars(self).update(_maker=_Maker(dataset, collate))

    def __getitem__(self, order: Order) -> Any:
        return self._maker.make(order)

    def __len__(self) -> int:
        return len(self._maker.dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_maker" not in vars(self):
            raise AttributeError(name)
        return getattr(self._maker.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._maker.dataset, name, value)


def as_it_is(batch: Any) -> Any:
    return batch
