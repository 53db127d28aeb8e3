"""A seed that all ranks of a group share, agreed on without a collective."""

import time
from functools import cached_property
from typing import Any

import torch.distributed as dist

from shardckpt.errors import RankError
from shardckpt.format.digests import digest
from shardckpt.ranks.job import is_distributed
from shardckpt.ranks.team import DEFAULT_TIMEOUT
from shardckpt.state.pytorch import default_store

_POLL_SECONDS = 0.2


class SharedSeed:
    """The first rank leaves its own in the job's store. The others look it up only when they need it.

    So ranks may make their loaders at different times, as under `main_process_first`. Loaders of one `kind` are paired
    in the order in which each rank has made them.
    """

    def __init__(self, own: int, group: Any = None, kind: object = None) -> None:
        """Without a `kind`, it is this rank's own."""
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD) if kind and is_distributed() else []
        if len(ranks) > 1:
            name, store = f"shardckpt/seed/{digest(repr((ranks, kind)).encode()).hex()}", default_store()
            self._key = f"{name}/{store.add(f'{name}/made/{dist.get_rank()}', 1)}"
            self._first_rank = ranks[0]
            if dist.get_rank() != ranks[0]:
                return
            store.set(self._key, str(own))
        self.value = own

    @cached_property
    def value(self) -> int:
        store, began = default_store(), time.monotonic()
        while not store.check([self._key]):
            if (waited := time.monotonic() - began) > DEFAULT_TIMEOUT:
                raise RankError(f"Rank {self._first_rank} has made no such DataLoader. Do so, or pass seed=.")
            time.sleep(min(_POLL_SECONDS, waited / 10 + 0.001))
        return int(store.get(self._key))
