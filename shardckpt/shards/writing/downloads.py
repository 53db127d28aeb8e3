"""The copies of one save from one GPU: each shard is gathered in a staging buffer, and leaves it in one DMA."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from shardckpt.format.shard import round_up
from shardckpt.gpu import cuda
from shardckpt.gpu.workspace import BLOCK_BYTES, GpuWorkspace
from shardckpt.host.tensors import SAME_SIZE_INTEGERS, is_opaque, torch_dtype
from shardckpt.shards.writing.packing import ShardLayout

_COPIES, _RESULTS = "copies", "results"  # the names of our streams


class Download:
    """Make it on the training thread. Our stream then follows what that thread has queued so far, and nothing newer."""

    def __init__(self, kept: GpuWorkspace, layouts: Sequence[ShardLayout]) -> None:
        self.kept, self.gpu = kept, kept.gpu
        self._lock = threading.Lock()  # so that no other shard comes between a gather and its DMA
        self._last: cuda.Event = None
        with self.on_training_stream():
            kept.make_room(round_up(max(layout.data_size for layout in layouts), BLOCK_BYTES))
            kept.weights  # noqa: B018 (uploads them now, so that our stream follows that too)

    @contextmanager
    def on_training_stream(self) -> Iterator[None]:
        """For work that has to see the state at the call. Our stream does nothing before it is done."""
        with self.gpu.working():
            yield
            self.gpu.queue_wait(self.gpu.record(), _COPIES)
            self._last = self.gpu.record(_COPIES)

    @contextmanager
    def on_our_stream(self) -> Iterator[None]:
        with self._lock, self.gpu.working(_COPIES):
            try:
                yield
            finally:
                self._last = self.gpu.record()

    @property
    def last(self) -> cuda.Event:
        """An event after all that is on our stream so far."""
        return self._last

    def drain(self) -> None:
        """After a failure, copies may still be on their way to buffers that are about to be used again."""
        self.gpu.wait(self._last)

    def stage(self, layout: ShardLayout, data: list[torch.Tensor]) -> torch.Tensor | None:
        """Queues the gathering of a shard. Returns its bytes, or None where the GPU had no room for the buffer."""
        staging, views = self.kept.staging, self.kept.staging_views
        if staging is None:
            return None
        if layout not in views:
            views[layout] = places_in(staging, layout)
        return gather(layout, data, staging, views[layout])

    def fetch(self, result: torch.Tensor) -> bytes:
        """A small result whose event has passed. It has its own stream, so that it waits for no shard."""
        with self.gpu.working(_RESULTS):
            return result.cpu().numpy().tobytes()


def places_in(room: torch.Tensor, layout: ShardLayout) -> list[torch.Tensor]:
    """Each piece's place among a shard's bytes."""
    parts = room[: layout.data_size].split(list(layout.lengths))
    pairs = zip(parts, layout.pieces, strict=True)
    return [place_in(part, torch_dtype(piece.form.dtype), piece.box.size) for part, piece in pairs]


def place_in(room: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """As integers, the bytes keep every bit and suit one kernel."""
    return room.view(SAME_SIZE_INTEGERS.get(dtype.itemsize, dtype)).view(shape)


def copy_pieces(places: list[torch.Tensor], data: list[torch.Tensor]) -> None:
    """Queues one kernel for all contiguous pieces of each width, and one for every other piece."""
    batches: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for place, tensor in zip(places, data, strict=True):
        if is_opaque(tensor):  # seen as integers, it would show what it wraps and not its values
            cuda.launch(partial(place.view(tensor.dtype).copy_, tensor))  # not every wrapper knows non_blocking
        elif tensor.is_conj() or tensor.is_neg():
            cuda.launch(partial(_copy_resolved, place.view(tensor.dtype), tensor))
        elif not tensor.is_contiguous():
            cuda.launch(partial(place.copy_, tensor.view(place.dtype), non_blocking=True))
        else:
            to, sources = batches.setdefault(place.dtype, ([], []))
            to.append(place)
            sources.append(tensor.view(place.dtype))
    for to, sources in batches.values():
        cuda.launch(partial(cuda.copy_each, to, sources))


def _copy_resolved(place: torch.Tensor, tensor: torch.Tensor) -> None:
    """Resolved on the GPU, so that a copy to the host leaves the CPU nothing to do before the DMA is done."""
    place.copy_(tensor.resolve_conj().resolve_neg(), non_blocking=True)


def gather(
    layout: ShardLayout, data: list[torch.Tensor], room: torch.Tensor, places: list[torch.Tensor]
) -> torch.Tensor:
    """Returns the shard's bytes in `room`, with zeros up to the end of a fingerprint's block."""
    copy_pieces(places, data)
    blocks = room[: round_up(layout.data_size, BLOCK_BYTES)]
    if len(blocks) > layout.data_size:
        cuda.launch(blocks[layout.data_size :].zero_)
    return blocks
