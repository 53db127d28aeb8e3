"""shardckpt.DataLoader."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data

from shardckpt.data.batches import BatchMaker, Orders, Position, as_it_is
from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.ranks.job import is_distributed
from shardckpt.text import log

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
        if seed is None:
            seed = 0 if self.generator is None else self.generator.initial_seed()
        self._position = Position(operator.index(seed), 0, 0)
        self._loaded: Position | None = None
        self._is_done_already = False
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

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It moves on as an epoch's last batch is handed out."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of another epoch. For the current one it does nothing, so a resumed loop may call it."""
        # A loop that saved on an epoch's last batch resumes with that epoch's number, and has nothing left of it.
        self._is_done_already = self._position is self._loaded and self._loaded[1:] == (epoch + 1, 0)
        if epoch != self.epoch and not self._is_done_already:
            self._position = Position(self._position.seed, operator.index(epoch), 0)

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        return len(self._orders.starts(0, self._length))

    @property
    def _length(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        orders = self._orders
        is_done, self._is_done_already, self._loaded = self._is_done_already, False, None
        while len(self) and not is_done:
            self._move_to(self._position.samples)
            orders.start, orders.length = self._position, self._length
            for batch in self._batches:
                is_last = self._move_to(self._position.samples + orders.global_size)
                handed_out = self._position
                yield batch
                if is_last and self._position == handed_out:
                    return
                if self._position != handed_out:  # a load has moved it, so what was prefetched is of no use
                    break

    def _move_to(self, samples: int) -> bool:
        """Returns whether that ends the epoch."""
        seed, epoch, _ = self._position
        is_over = not self._orders.starts(samples, self._length)
        self._position = Position(seed, epoch + 1, 0) if is_over else Position(seed, epoch, samples)
        return is_over

    def state_dict(self) -> dict[str, int]:
        return {**self._position._asdict(), "length": self._length}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if not state.keys() >= {*Position._fields, "length"}:
            raise UsageError("The saved state is another kind of loader's. Leave it out with skip=.")
        if state["length"] != self._length:
            log.warning(
                "The dataset had %d samples and now has %d, so this epoch may repeat or miss some.",
                state["length"],
                self._length,
            )
        self._loaded = self._position = Position(*(operator.index(state[name]) for name in Position._fields))
