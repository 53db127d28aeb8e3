"""Loads tensors that overlap in memory, such as a flat buffer and its slices."""

from bisect import bisect_left
from collections import defaultdict

import torch

from shardckpt.host.tensors import extent_of
from shardckpt.loading.match.walk import Value


class Views:
    def __init__(self) -> None:
        self._extents: list[tuple[int, int]] = []  # of the claimed tensors, in order
        # All by the address of a storage.
        self._claimed: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._sharing: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
        self._agrees: dict[int, bool] = {}

    def claim(self, live: torch.Tensor) -> bool:
        """Whether it may be read into directly, since no tensor before it can overlap it."""
        start, stop = extent_of(live)
        if start in (0, stop):
            return True
        at = bisect_left(self._extents, (stop,))
        if at and self._extents[at - 1][1] > start:
            return False
        self._extents.insert(at, (start, stop))
        self._claimed[live.untyped_storage().data_ptr()].append(live)
        return True

    def share(self, live: torch.Tensor, new: torch.Tensor) -> Value:
        """`live` with the values of `new` if all views of its storage can have theirs at once, and otherwise `new`."""
        storage = live.untyped_storage().data_ptr()
        self._sharing[storage].append((live, new))

        def value() -> torch.Tensor:
            if storage not in self._agrees:
                self._agrees[storage] = self._fill_all(storage)
            return live if self._agrees[storage] else new

        return value

    @torch.no_grad()
    def _fill_all(self, storage: int) -> bool:
        sharing, claimed = self._sharing[storage], self._claimed[storage]
        if all(has_values_of(*pair) for pair in sharing):
            return True
        if not claimed:  # what it overlaps is in another storage, as two tensors of one NumPy array are
            return False
        loaded = [(live, live.clone()) for live in claimed]
        for live, new in sharing:
            live.copy_(new)
        if all(has_values_of(*pair) for pair in (*loaded, *sharing)):
            return True
        for live, values in loaded:
            live.copy_(values)
        return False


def has_values_of(live: torch.Tensor, new: torch.Tensor) -> bool:
    return torch.equal(live, new.to(live))
