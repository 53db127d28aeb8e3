"""shardckpt.DataLoader."""

import operator
import sys
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data

from shardckpt.arguments import checked
from shardckpt.data.batches import BatchMaker, as_it_is
from shardckpt.data.order import Orders, Position
from shardckpt.data.seeds import SharedSeed
from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.ranks.job import is_distributed

_WORKER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers", "pin_memory_device"),
)


class DataLoader(data.DataLoader[Any]):
    """torch's loader for map-style datasets, which also splits each global batch over the ranks of `group`.

    A loop over it goes on from where the last one stopped, to the end of that epoch. `batch_size` is per rank.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = None,
        *arguments: Any,
        seed: int | None = None,
        group: Any = None,
        **options: Any,
    ) -> None:
        checked({"batch_size": batch_size, "shuffle": shuffle, "seed": seed, "group": group})
        if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
            raise UnsupportedError(
                "shardckpt.DataLoader needs a map-style dataset. For an iterable, use torchdata's StatefulDataLoader."
            )
        if any(each is not None for each in (*arguments[:2], options.get("sampler"), options.get("batch_sampler"))):
            raise UsageError("shardckpt.DataLoader orders and splits the samples itself, so it takes no sampler.")
        if batch_size is None or not options.get("in_order", True):
            raise UsageError("shardckpt.DataLoader needs a batch_size, and hands out its batches in order.")
        super().__init__(dataset, batch_size, shuffle, *arguments, **options)
        rank, ranks = (dist.get_rank(group), dist.get_world_size(group)) if is_distributed() else (0, 1)
        if rank < 0:
            raise UsageError(f"Rank {dist.get_rank()} is not in the group that was passed.")
        self._position = Position(0, 0, self._length)
        self._seed = self._seed_for(seed, group, bool(shuffle))
        self._loaded: Position | None = None
        self._is_done_already = False
        self._may_be_a_look = True  # until the first batch after this, or after a load
        self._before_look: Position | None = None  # while that batch is the only one that was taken
        self._is_look_over = False  # its iterator has been dropped
        self._orders = Orders(batch_size, bool(shuffle), self.drop_last, rank, ranks)
        # Its own generator, or each new iterator would draw a seed from the training loop's.
        self._batches: data.DataLoader[Any] = data.DataLoader(
            BatchMaker(dataset, self.collate_fn),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._orders,
            collate_fn=as_it_is,
            generator=torch.Generator(),
            **{name: getattr(self, name) for name in _WORKER_OPTIONS},
        )

    def _seed_for(self, given: int | None, group: Any, shuffle: bool) -> SharedSeed:
        if given is not None:
            return SharedSeed(operator.index(given))
        own = torch.initial_seed() if self.generator is None else self.generator.initial_seed()
        return SharedSeed(own, group, kind=(shuffle, self._length))

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It moves on as an epoch's last batch is handed out."""
        return (self._before_look if self._before_look and self._is_look_over else self._position).epoch

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of another epoch. For the current one it does nothing, so a resumed loop may call it."""
        self._take_back_a_look()
        # A loop that saved on an epoch's last batch resumes with that epoch's number, and has nothing left of it.
        self._is_done_already = self._position is self._loaded and self._loaded[:2] == (epoch + 1, 0)
        if epoch != self.epoch and not self._is_done_already:
            self._position = Position(operator.index(epoch), 0, self._length)

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        return len(self._orders.starts(0, self._length))

    @property
    def _length(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._take_back_a_look()
        if self._is_done_already:
            self._is_done_already, self._loaded = False, None
            return
        while len(self):
            before = self._position
            for batch in self._rest_of_the_epoch():
                is_last = self._move_to(self._position.samples + self._orders.global_size)
                handed_out = self._position
                if self._may_be_a_look:
                    yield from self._first(batch, before)
                else:
                    yield batch
                if self._position != handed_out:  # a load has moved it, so what was prefetched is of no use
                    break
                if is_last:
                    return

    def _rest_of_the_epoch(self) -> Iterable[Any]:
        if problem := _shrinking(self._position, self._length):
            raise UsageError(f"Cannot go on: {problem}. Begin the next epoch: loader.set_epoch(loader.epoch + 1).")
        if not self._position.samples:
            self._position = self._position._replace(length=self._length)
        self._move_to(self._position.samples)

        self._orders.seed, self._orders.start = self._seed.value, self._position
        if self.num_workers or self.pin_memory:
            return self._batches
        return map(self._batches.dataset.__getitem__, self._orders)

    def _first(self, batch: Any, before: Position) -> Iterator[Any]:
        """Hands it out. Unless the next is asked for, or the loader is saved before its next loop, it was a look."""
        self._may_be_a_look, self._before_look, self._is_look_over = False, before, False
        try:
            yield batch
        except GeneratorExit:
            self._is_look_over = True
            raise
        if self._before_look is before:
            self._before_look = None

    def _take_back_a_look(self) -> None:
        if self._before_look is not None:
            self._position, self._before_look = self._before_look, None

    def _move_to(self, samples: int) -> bool:
        """Returns whether that ends the epoch."""
        epoch, _, length = self._position
        is_over = not self._orders.starts(samples, length)
        self._position = Position(epoch + 1, 0, self._length) if is_over else Position(epoch, samples, length)
        return is_over

    def state_dict(self) -> dict[str, int]:
        self._before_look = None
        return {"seed": self._seed.value, **self._position._asdict(), "most_listed": self._orders.most_listed}

    def problem_with(self, state: Any) -> str | None:
        """Why it cannot go on from that state, if it cannot."""
        names = ("seed", *Position._fields)
        if not isinstance(state, dict) or not state.keys() >= {*names}:
            return "the saved state is another kind of loader's"
        if not all(isinstance(state[name], Integral) for name in names):
            return None  # the ranks differed, of which a load says more
        return _shrinking(Position(*(state[name] for name in Position._fields)), self._length)

    def load_state_dict(self, state: dict[str, int]) -> None:
        if problem := self.problem_with(state):
            raise UsageError(f"The DataLoader cannot go on: {problem}. Leave it out with skip=.")
        self._seed = SharedSeed(operator.index(state["seed"]))
        self._loaded = self._position = Position(*(operator.index(state[name]) for name in Position._fields))
        # A state without this was saved with every epoch's order listed, and goes on in that order.
        self._orders.most_listed = state.get("most_listed", sys.maxsize)
        self._may_be_a_look, self._before_look = True, None


def _shrinking(position: Position, length: int) -> str | None:
    """A dataset that has grown finishes the epoch as it began it."""
    if position.samples and length < position.length:
        return (
            f"the dataset has shrunk from {position.length} samples to {length} in the middle of an epoch, so there is "
            "no telling which have been seen"
        )
    return None
