"""Fills tensors from lazy ones: those stored in a checkpoint, and those computed or read from a foreign file."""

from collections.abc import Generator, Iterable, Iterator
from functools import partial
from itertools import cycle, filterfalse

import torch

from shardckpt.format.boxes import Box, Shape, cut, whole
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.shard import round_up
from shardckpt.format.values import TensorLeaf
from shardckpt.host import machine
from shardckpt.host.buffers import Buffer, SlotPool
from shardckpt.host.tensors import Request, allocate, tensor_in
from shardckpt.host.threads import Crew
from shardckpt.host.workers import run_parallel
from shardckpt.shards.reading.scatter import Scatter
from shardckpt.shards.reading.stored import PieceSource, StoredTensor

BATCH_BYTES = 64 << 20
_COMPARED_ELEMENTS = 1 << 20
_WORTH_A_THREAD = 256 << 10
_MOST_THREADS = 4  # each needs memory to compute in


class Computed(TensorLeaf):
    """A tensor that produces any box of itself on demand."""

    is_parallel = True  # whether several such tensors gain from being read at the same time

    def __init__(self, dtype: str, shape: Shape) -> None:
        self.dtype = dtype
        self.shape = shape

    def read_into(self, box: Box, out: torch.Tensor) -> None:
        raise NotImplementedError


def fill(requests: Iterable[Request], threads: int | None = None) -> None:
    stored: dict[PieceSource, list[Request]] = {}
    for request in requests:
        if isinstance(request.tensor, StoredTensor):
            stored.setdefault(request.tensor.checkpoint, []).append(request)
        elif request.box.volume:
            request.tensor.read_into(request.box, request.out)
    for checkpoint, batch in stored.items():
        Scatter(checkpoint, batch).run(threads=threads)


def read_box(tensor: TensorLeaf, box: Box | None = None, dtype: str | None = None) -> torch.Tensor:
    box = box or whole(tensor.shape)
    out = allocate(dtype or tensor.dtype, box.size)
    fill([Request(tensor, box, out)])
    return out


def is_equal(a: TensorLeaf, b: TensorLeaf) -> bool:
    """Bit for bit. It stops at the first slab that differs."""
    if a is b:
        return True
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    slabs = cut(whole(a.shape), _COMPARED_ELEMENTS)
    return all(torch.equal(_read_bytes(a, slab), _read_bytes(b, slab)) for slab in slabs)


def _read_bytes(tensor: TensorLeaf, box: Box) -> torch.Tensor:
    return read_box(tensor, box).view(-1).view(torch.uint8)


def in_slabs(tensors: Iterable[TensorLeaf], slots: SlotPool) -> Generator[Request, None, None]:
    """The tensors' values in order, a few at a time. Each slab is valid until the next is asked for.

    The next batch is read while the caller works on this one.
    """
    with slots.slot() as first, slots.slot() as second:
        ready: list[Request] = []
        for batch in _batches(tensors, cycle((first, second))):
            reader = Crew("shardckpt-read")
            try:
                reader.start(partial(_fill_side_by_side, batch, torch.is_inference_mode_enabled()))
                yield from ready
                reader.wait()
            finally:
                reader.call_off()
            reader.raise_failure()
            ready = batch
        yield from ready


def _fill_side_by_side(batch: list[Request], is_inference: bool) -> None:
    """Slabs that were made in inference mode can be written only in it, and each thread has a mode of its own."""

    def fill_some(requests: Iterable[Request]) -> None:
        with torch.inference_mode(is_inference):
            fill(requests)

    fill_some(filterfalse(_is_worth_a_thread, batch))
    threads = min(machine.threads(), machine.cores(), _MOST_THREADS)
    run_parallel([[request] for request in batch if _is_worth_a_thread(request)], fill_some, threads)


def _is_worth_a_thread(request: Request) -> bool:
    """Reading stored tensors takes threads of its own, and small ones would only queue for the GIL."""
    tensor = request.tensor
    return isinstance(tensor, Computed) and tensor.is_parallel and request.out.nbytes >= _WORTH_A_THREAD


def _batches(tensors: Iterable[TensorLeaf], buffers: Iterator[Buffer]) -> Iterator[list[Request]]:
    batch: list[Request] = []
    buffer, offset = next(buffers), 0
    for tensor in tensors:
        itemsize = ITEMSIZE[tensor.dtype]
        # Cut by elements, so that equal shapes give equal slabs whatever their dtypes.
        for box in cut(whole(tensor.shape), BATCH_BYTES // max(ITEMSIZE.values())):
            if offset + box.volume * itemsize > BATCH_BYTES:
                yield batch
                batch, buffer, offset = [], next(buffers), 0
            batch.append(Request(tensor, box, tensor_in(buffer.view, offset, tensor.dtype, box.size)))
            offset += round_up(box.volume * itemsize, 64)
    yield batch
