"""Digests of live tensors: to compare ranks, and to recognise a base model however it is split."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from shardckpt.format.boxes import Box
from shardckpt.format.digests import digest
from shardckpt.host.tensors import SAME_SIZE_INTEGERS, Held, bytes_of, is_opaque, slabs
from shardckpt.state.wrappers import plain_copy

_SLAB_BYTES = 16 << 20
_CPU_SLAB_BYTES = 512 << 10
_SAMPLE_ELEMENTS = 256
_WORDS = {1: torch.int8, 2: torch.int16}
_MASK = (1 << 64) - 1
PartSums = list[tuple[Box, int]]


def _on_the_host(tensor: torch.Tensor) -> torch.Tensor:
    return plain_copy(tensor) if is_opaque(tensor) else tensor.cpu().contiguous()


def local_digest(tensor: Held) -> bytes:
    digests = [f"{tensor.dtype}{tensor.shape}".encode()]
    for _, part in tensor.parts:
        for _, slab in slabs(part, _SLAB_BYTES):
            dense = _on_the_host(slab.resolve_conj().resolve_neg())
            digests.append(digest(bytes_of(dense)))
    return digest(*digests)


def sampled_digests(tensors: Sequence[Held], turn: int) -> list[bytes]:
    """Of a few elements of each tensor. Over the turns, the sample goes through all of them."""
    groups: dict[tuple[torch.device, torch.dtype], list[tuple[int, torch.Tensor]]] = {}
    for at, tensor in enumerate(tensors):
        for data in tensor.data:
            sample = _sample(data, turn)
            groups.setdefault((sample.device, sample.dtype), []).append((at, sample))
    digests = [b""] * len(tensors)
    for members in groups.values():
        joined = _on_the_host(torch.cat([sample for _, sample in members]))  # one transfer for all
        view, start = bytes_of(joined), 0
        for at, sample in members:
            digests[at] = digest(digests[at], view[start : start + sample.nbytes])
            start += sample.nbytes
    return digests


def _sample(data: torch.Tensor, turn: int) -> torch.Tensor:
    data = data.resolve_conj().resolve_neg()
    bits, count = data.view(SAME_SIZE_INTEGERS.get(data.element_size(), data.dtype)), data.numel()
    stride = -(-count // _SAMPLE_ELEMENTS) | 1  # odd, so that it does not follow one column
    if bits.is_contiguous():
        return bits.view(-1)[turn % stride :: stride]
    return bits.take(torch.arange(min(turn % stride, count), count, stride, device=bits.device))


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
    mixed = (np.arange(start, start + count, dtype=np.uint64) + np.uint64((axis << 48) + 1)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return torch.from_numpy(((mixed ^ (mixed >> np.uint64(32))) | np.uint64(1)).view(np.int64))
