"""Splits reads that cannot all run at once."""

from collections.abc import Iterator
from typing import TypeVar

import torch

from shardckpt.format.boxes import Box
from shardckpt.host.tensors import Request, allocate, extent_of
from shardckpt.shards.lazy import fill
from shardckpt.shards.reading.stored import StoredTensor

T = TypeVar("T")
_BATCH_BYTES = 256 << 20


def without_overlap(requests: list[Request]) -> list[list[Request]]:
    """Groups in which no two outputs share memory, as tied weights do.

    Bytes are hashed where they land, so two reads into one place could each make the other look like damage.
    """
    groups: list[list[Request]] = []
    ends: dict[torch.device, list[int]] = {}  # of the last output in each group
    for request in sorted(requests, key=lambda request: request.out.data_ptr()):
        start, stop = extent_of(request.out)
        taken = ends.setdefault(request.out.device, [])
        number = next((at for at, end in enumerate(taken) if end <= start), len(taken))
        taken[number : number + 1] = [stop]
        if number == len(groups):
            groups.append([])
        groups[number].append(request)
    return groups


def in_batches(wanted: list[tuple[T, StoredTensor, Box]]) -> Iterator[tuple[T, torch.Tensor]]:
    """Each box in a new tensor. Many are read together, and few are in memory at a time."""
    batch: list[tuple[T, Request]] = []
    size = 0
    for count, (key, stored, box) in enumerate(wanted, 1):
        batch.append((key, Request(stored, box, out := allocate(stored.dtype, box.size))))
        size += out.nbytes
        if size >= _BATCH_BYTES or count == len(wanted):
            fill(request for _, request in batch)
            yield from ((key, request.out) for key, request in batch)
            batch, size = [], 0
