"""Fills tensors from lazy ones: those stored in a checkpoint, and those computed or read from a foreign file."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle

import torch

from shardckpt.errors import UnsupportedError
from shardckpt.format.boxes import Box, Shape, cut, flat_boxes, intersect, whole
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.index import Piece, ShardRecord
from shardckpt.format.shard import round_up
from shardckpt.format.values import TensorLeaf
from shardckpt.stream import cuda
from shardckpt.stream.buffers import Buffer, SlotPool
from shardckpt.stream.ranges import Span
from shardckpt.stream.reader import Damage, ShardReader
from shardckpt.stream.stored import OpenCheckpoint, StoredTensor
from shardckpt.stream.tensors import DTYPE_NAMES, Request, allocate, is_opaque, is_plain_memory, tensor_in
from shardckpt.stream.threads import Crew
from shardckpt.stream.uploads import Uploads
from shardckpt.stream.workers import ProgressCallback

BATCH_BYTES = 64 << 20


class Computed(TensorLeaf):
    """A tensor that produces any box of itself on demand."""

    def __init__(self, dtype: str, shape: Shape) -> None:
        self.dtype = dtype
        self.shape = shape

    def read_into(self, box: Box, out: torch.Tensor) -> None:
        raise NotImplementedError


class Scatter:
    """The reads that fill some tensors from one checkpoint. Planning them reads indexes and changes nothing."""

    def __init__(self, checkpoint: OpenCheckpoint, requests: Sequence[Request]) -> None:
        self.checkpoint = checkpoint
        self.wanted: dict[ShardRecord, list[Span]] = {}
        self._requests = requests  # keeps alive the memory that the spans point to
        devices = [request.out.device for request in requests]
        self._devices = set(devices)
        hosts = {device for device in self._devices if device.type == "cpu" and not cuda.drives(device)}
        for request, device in zip(requests, devices, strict=True):
            for piece, region in checkpoint.pieces(request.tensor, request.box):
                self.wanted.setdefault(piece.shard, []).append(self._span(request, piece, region, device in hosts))

    def run(self, progress: ProgressCallback | None = None, damage: list[Damage] | None = None) -> None:
        folder, workspace = self.checkpoint.folder, self.checkpoint.workspace
        uploads = Uploads(self._devices, workspace)
        reader = ShardReader(folder, workspace, damage=damage, receiver=uploads)
        uploads.run(partial(reader.read, self.wanted, progress))

    def _span(self, request: Request, piece: Piece, region: Box, is_on_host: bool) -> Span:
        stored, box, out = request
        if is_opaque(out):
            raise UnsupportedError(f"A {type(out).__name__} has no memory of its own to load into.")
        if region != box:
            out = out[region.slices_in(box)]
        if region == piece.box:
            start, stop = piece.start, piece.start + piece.length
        else:
            start, stop = (piece.start + at * ITEMSIZE[stored.dtype] for at in region.flat_range_in(piece.box))
        if DTYPE_NAMES.get(out.dtype) == stored.dtype and stop - start == out.nbytes and is_plain_memory(out):
            if is_on_host:
                return Span(start, stop, out.data_ptr())
            if cuda.drives(out.device):
                as_bytes = out.as_strided((out.numel(),), (1,)).view(torch.uint8)
                return Span(start, stop, pair_up=partial(_pair_up_bytes, as_bytes, start))
        return Span(start, stop, pair_up=partial(_pair_up, stored.dtype, piece, region, out))


def _pair_up_bytes(
    out: torch.Tensor, first: int, data: memoryview, start: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """With the fewest views: making or dropping one gives up the GIL, for which the reading threads then queue."""
    part = out if len(data) == out.nbytes else out[start - first : start - first + len(data)]
    yield part, torch.frombuffer(data, dtype=torch.uint8)


def _pair_up(
    dtype: str, piece: Piece, region: Box, out: torch.Tensor, data: memoryview, start: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The parts of `out`, which is to hold `region`, with their values in `data`: the shard's, from `start` on."""
    if len(data) == piece.length and region == piece.box:
        yield out, tensor_in(data, 0, dtype, region.size)
        return
    itemsize, offset = ITEMSIZE[dtype], 0
    first = (start - piece.start) // itemsize
    for part in flat_boxes(piece.box, first, first + len(data) // itemsize):
        if overlap := intersect(part, region):
            yield out[overlap.slices_in(region)], tensor_in(data, offset, dtype, part.size)[overlap.slices_in(part)]
        offset += part.volume * itemsize


def fill(requests: Iterable[Request]) -> None:
    stored: dict[OpenCheckpoint, list[Request]] = {}
    for request in requests:
        if isinstance(request.tensor, StoredTensor):
            stored.setdefault(request.tensor.checkpoint, []).append(request)
        elif request.box.volume:
            request.tensor.read_into(request.box, request.out)
    for checkpoint, batch in stored.items():
        Scatter(checkpoint, batch).run()


def read_box(tensor: TensorLeaf, box: Box | None = None, dtype: str | None = None) -> torch.Tensor:
    box = box or whole(tensor.shape)
    out = allocate(dtype or tensor.dtype, box.size)
    fill([Request(tensor, box, out)])
    return out


def in_slabs(tensors: Iterable[TensorLeaf], slots: SlotPool) -> Generator[Request, None, None]:
    """The tensors' values in order, a few at a time. Each slab is valid until the next is asked for.

    The next batch is read while the caller works on this one.
    """
    with slots.slot() as first, slots.slot() as second:
        ready: list[Request] = []
        for batch in _batches(tensors, cycle((first, second))):
            reader = Crew("shardckpt-read")
            try:
                reader.start(partial(fill, batch))
                yield from ready
                reader.wait()
            finally:
                reader.call_off()
            reader.raise_failure()
            ready = batch
        yield from ready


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
