"""A seed that all ranks of a job share, agreed on without a collective."""

import time
from functools import cached_property
from typing import Any

import torch.distributed as dist

from shardckpt.errors import RankError
from shardckpt.format.digests import digest
from shardckpt.ranks.job import is_distributed
from shardckpt.ranks.team import DEFAULT_TIMEOUT
from shardckpt.state.pytorch import default_store

_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 60  # with rank 0, where it is in another group and may never make such a loader


class SharedSeed:
    """Rank 0 leaves its own in the job's store. The others look it up only when they need it.

    So ranks may make their loaders at different times, as under `main_process_first`. Loaders of one `kind` are paired
    in the order in which each rank has made them. They share the seed whatever their groups: the ranks that split one
    model are in different ones, and need the same batches.
    """

    def __init__(self, own: int, group: Any = None, kind: object = None) -> None:
        """Without a `kind`, it is this rank's own."""
        if not (kind and is_distributed() and dist.get_world_size() > 1):
            self.value = own
            return
        name = f"shardckpt/seed/{digest(repr(kind).encode()).hex()}"
        self._own = own
        self._first_rank = min(dist.get_process_group_ranks(group or dist.group.WORLD))
        made_so_far = default_store().add(f"{name}/made/{dist.get_rank()}", 1)
        self._key = f"{name}/{made_so_far}"
        if dist.get_rank() == 0:
            self.value = self._offer()

    def _offer(self) -> int:
        """The first offer holds."""
        return int(default_store().compare_set(self._key, "", str(self._own)))

    @cached_property
    def value(self) -> int:
        store, began = default_store(), time.monotonic()
        while not store.check([self._key]):
            waited = time.monotonic() - began
            if waited > _PATIENCE_SECONDS and dist.get_rank() == self._first_rank:
                return self._offer()
            if waited > DEFAULT_TIMEOUT:
                raise RankError(f"Rank {self._first_rank} has made no such DataLoader. Do so, or pass seed=.")
            time.sleep(min(_POLL_SECONDS, waited / 10 + 0.001))
        return int(store.get(self._key))
