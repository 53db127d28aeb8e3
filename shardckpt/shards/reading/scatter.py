"""Plans the reads that fill tensors from one checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from shardckpt.errors import UnsupportedError
from shardckpt.format.boxes import Box, flat_boxes, intersect
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.index import Piece, ShardRecord
from shardckpt.gpu import cuda
from shardckpt.gpu.uploads import Uploads
from shardckpt.host.tensors import DTYPE_NAMES, Request, is_opaque, is_plain_memory, tensor_in, torch_dtype
from shardckpt.host.workers import ProgressCallback
from shardckpt.shards.reading.mending import Mending
from shardckpt.shards.reading.ranges import Span
from shardckpt.shards.reading.reader import Damage, ShardReader
from shardckpt.shards.reading.stored import PieceSource, StoredTensor


class Scatter:
    """The reads that fill some tensors from one checkpoint. Planning them reads indexes and changes nothing."""

    def __init__(self, checkpoint: PieceSource, requests: Sequence[Request]) -> None:
        self.checkpoint = checkpoint
        self.wanted: dict[ShardRecord, list[Span]] = {}
        self.mending: Mending | None = None
        self._requests = requests  # keeps alive the memory that the spans point to
        devices = [request.out.device for request in requests]
        self._devices = set(devices)
        hosts = {device for device in self._devices if device.type == "cpu" and not cuda.drives(device)}
        checkpoint.read_indexes(each[:2] for each in requests if type(each.tensor) is StoredTensor)
        for request, device in zip(requests, devices, strict=True):
            for piece, region in request.tensor.pieces(request.box):
                self.wanted.setdefault(piece.shard, []).append(self._span(request, piece, region, device in hosts))

    def inspect(self, tensor: StoredTensor, box: Box, look: Callable[[torch.Tensor], object] | None = None) -> None:
        """Also reads that box. `look` is shown its values, some at a time and on any thread."""
        for piece, region in tensor.pieces(box):
            show = partial(_show, tensor.dtype, piece, region, look) if look else None
            self.wanted.setdefault(piece.shard, []).append(Span(*_range_of(tensor, piece, region), pair_up=show))

    def verify(self, wanted: dict[ShardRecord, list[Span]]) -> None:
        """Also reads and checks these bytes, which go nowhere."""
        for shard, spans in wanted.items():
            self.wanted.setdefault(shard, []).extend(Span(span.start, span.stop) for span in spans)

    def run(
        self, progress: ProgressCallback | None = None, damage: list[Damage] | None = None, threads: int | None = None
    ) -> None:
        workspace = self.checkpoint.workspace
        uploads = Uploads(self._devices, workspace)
        reader = ShardReader(self.checkpoint.locator, workspace, damage=damage, receiver=uploads, mending=self.mending)
        uploads.run(partial(reader.read, self.wanted, progress, threads))

    def _span(self, request: Request, piece: Piece, region: Box, is_on_host: bool) -> Span:
        stored, box, out = request
        if is_opaque(out):
            raise UnsupportedError(f"A {type(out).__name__} has no memory of its own to load into.")
        if region != box:
            out = out[region.slices_in(box)]
        start, stop = _range_of(stored, piece, region)
        is_in_order = stop - start == region.volume * ITEMSIZE[stored.dtype] and is_plain_memory(out)
        if is_in_order and DTYPE_NAMES.get(out.dtype) == stored.dtype:
            if is_on_host:
                return Span(start, stop, out.data_ptr())
            if cuda.drives(out.device):
                as_bytes = out.as_strided((out.numel(),), (1,)).view(torch.uint8)
                return Span(start, stop, pair_up=partial(_pair_up_flat, torch.uint8, as_bytes, start))
        elif is_in_order and is_on_host:
            flat = out.as_strided((out.numel(),), (1,))
            return Span(start, stop, pair_up=partial(_pair_up_flat, torch_dtype(stored.dtype), flat, start))
        return Span(start, stop, pair_up=partial(_pair_up, stored.dtype, piece, region, out))


def _range_of(tensor: StoredTensor, piece: Piece, region: Box) -> tuple[int, int]:
    """In the shard's data."""
    if region == piece.box:
        return piece.start, piece.start + piece.length
    first, end = region.flat_range_in(piece.box)
    return piece.start + first * ITEMSIZE[tensor.dtype], piece.start + end * ITEMSIZE[tensor.dtype]


def _pair_up_flat(
    dtype: torch.dtype, out: torch.Tensor, first: int, data: memoryview, start: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """With the fewest views: making or dropping one gives up the GIL, for which the reading threads then queue."""
    at, count = (start - first) // dtype.itemsize, len(data) // dtype.itemsize
    yield out if count == out.numel() else out[at : at + count], torch.frombuffer(data, dtype=dtype)


def _pair_up(
    dtype: str, piece: Piece, region: Box, out: torch.Tensor, data: memoryview, start: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The parts of `out`, which is to hold `region`, with their values."""
    for box, values in _values_in(dtype, piece, region, data, start):
        yield out if box is region else out[box.slices_in(region)], values


def _show(
    dtype: str, piece: Piece, region: Box, look: Callable[[torch.Tensor], object], data: memoryview, start: int
) -> tuple[()]:
    if region == piece.box:
        look(torch.frombuffer(data, dtype=torch_dtype(dtype)))
    else:
        for _, values in _values_in(dtype, piece, region, data, start):
            look(values)
    return ()


def _values_in(
    dtype: str, piece: Piece, region: Box, data: memoryview, start: int
) -> Iterator[tuple[Box, torch.Tensor]]:
    """The boxes of `region` that lie in `data`, which is the shard's from `start` on."""
    if len(data) == piece.length and region == piece.box:
        yield region, tensor_in(data, 0, dtype, region.size)
        return
    itemsize, offset = ITEMSIZE[dtype], 0
    first = (start - piece.start) // itemsize
    for part in flat_boxes(piece.box, first, first + len(data) // itemsize):
        if overlap := intersect(part, region):
            yield overlap, tensor_in(data, offset, dtype, part.size)[overlap.slices_in(part)]
        offset += part.volume * itemsize
