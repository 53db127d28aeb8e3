"""A digest that ranks can add up, so that it is the same however a tensor is split."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from shardckpt.format.boxes import Box
from shardckpt.host.tensors import Held, slabs

_SLAB_BYTES = 16 << 20
_CPU_SLAB_BYTES = 512 << 10
_WORDS = {1: torch.int8, 2: torch.int16}
_MASK = (1 << 64) - 1
PartSums = list[tuple[Box, int]]


def part_sums(tensor: Held) -> PartSums:
    """Each box's share of the additive digest that spec/format.md defines."""
    sums = []
    for box, part in tensor.parts:
        total = torch.zeros((), dtype=torch.int64, device=part.device)
        slab_bytes = _CPU_SLAB_BYTES if part.is_cpu else _SLAB_BYTES
        for inner, slab in slabs(part, slab_bytes):
            words = slab.resolve_conj().contiguous().view(-1).view(_WORDS.get(part.element_size(), torch.int32))
            values = words.view(*inner.size, -1).long()
            starts = [base + start for base, start in zip(box.offset, inner.offset, strict=True)] + [0]
            for axis in reversed(range(values.dim())):
                values = values.mul_(_weights(axis, starts[axis], values.shape[axis]).to(part.device))
                values = values.squeeze(-1) if values.shape[-1] == 1 else values.sum(-1)
            total += values
        sums.append((box, int(total)))
    return sums


def combined(sums: Iterable[tuple[Any, int]]) -> int:
    """Adds up the shares of all ranks, counting a box that several hold once."""
    return sum(dict(sums).values()) & _MASK


@lru_cache(maxsize=16)
def _weights(axis: int, start: int, count: int) -> torch.Tensor:
    positions = np.arange(start, start + count, dtype=np.uint64) + np.uint64((axis << 48) + 1)
    mixed = positions * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return torch.from_numpy(((mixed ^ (mixed >> np.uint64(32))) | np.uint64(1)).view(np.int64))
