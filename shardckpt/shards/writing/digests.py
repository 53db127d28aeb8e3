"""Digests of live tensors, by which ranks compare their copies. Each covers every byte, whatever the strides."""

from collections.abc import Collection, Iterator, Sequence

import torch

from shardckpt.format.digests import digest, digest_of_each
from shardckpt.format.shard import round_up
from shardckpt.gpu import cuda
from shardckpt.gpu.workspace import BLOCK_BYTES, GpuWorkspace, block_sums, gpus_among
from shardckpt.host import machine
from shardckpt.host.tensors import Held, bytes_of, copy_bits, is_plain_memory, slabs
from shardckpt.host.workers import run_parallel
from shardckpt.host.workspace import Workspace
from shardckpt.shards.writing.downloads import copy_pieces, place_in

SHORT_BYTES = 8
_BATCH_BYTES = 32 << 20  # what one thread takes at a time, and the most that is gathered on a GPU at once
_HOST_SLAB_BYTES = 4 << 20


class TensorDigests:
    """Use it on the training thread, for one save. It reads each tensor once."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._known: dict[tuple[Held, bool], bytes] = {}

    def of(self, tensors: Sequence[Held], on_the_host: Collection[Held]) -> list[bytes]:
        """XXH3 of the bytes on the host, and of their fingerprint on a GPU. So all holders must use the same one."""
        keys = [(held, cuda.drives(held.form.device) and held not in on_the_host) for held in tensors]
        by_gpu: dict[torch.device | None, list[Held]] = {}
        for held, is_on_gpu in dict.fromkeys(keys):
            if (held, is_on_gpu) not in self._known:
                by_gpu.setdefault(held.form.device if is_on_gpu else None, []).append(held)
        for device, batch in by_gpu.items():
            found = _on_a_gpu(batch, gpus_among([device], self._workspace)[device]) if device else _on_the_host(batch)
            self._known.update(((held, device is not None), found[held][:SHORT_BYTES]) for held in batch)
        return [self._known[key] for key in keys]


def _on_the_host(tensors: list[Held]) -> dict[Held, bytes]:
    batches: list[list[Held]] = [[]]
    size = 0
    for held in tensors:
        if size > _BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(held)
        size += sum(part.nbytes for part in held.data)
    found: dict[Held, bytes] = {}

    def work(batch: list[Held]) -> None:
        for held in batch:
            found[held] = digest_of_each(_bytes_in(held))

    # Only the caller's thread follows the stream of a device.
    is_on_cpu = all(held.form.device.type == "cpu" for held in tensors)
    run_parallel(batches, work, min(machine.threads(), machine.cores()) if is_on_cpu else 1)
    return found


def _bytes_in(held: Held) -> Iterator[memoryview]:
    """Each view is valid until the next is asked for."""
    for part in held.data:
        if part.is_cpu and is_plain_memory(part):
            yield bytes_of(part)
            continue
        for _, slab in slabs(part, _HOST_SLAB_BYTES):
            dense = torch.empty(slab.shape, dtype=slab.dtype, device="cpu")
            copy_bits(dense, slab)
            yield bytes_of(dense)


def _on_a_gpu(tensors: list[Held], kept: GpuWorkspace) -> dict[Held, bytes]:
    """Each slab begins a block, so that a tensor's sums do not depend on its neighbours."""
    pieces: list[torch.Tensor] = []
    blocks: dict[Held, slice] = {}
    count = 0
    for held in tensors:
        own = [slab for part in held.data for slab in _slabs_of(part)]
        blocks[held] = slice(count, count := count + sum(map(_blocks_of, own)))
        pieces += own
    with kept.gpu.working():
        kept.make_room(min(_BATCH_BYTES, count * BLOCK_BYTES))
        room = kept.gpu.allocate(8 * count) if kept.staging is not None else None
        if room is not None:
            _queue_sums(pieces, kept, room.view(torch.int64))
        kept.gpu.wait(kept.gpu.record())
        if room is None:
            sums = torch.cat([_sums_by_the_cpu(piece) for piece in pieces])
        else:
            sums = room.view(torch.int64).cpu()
    data = bytes_of(sums)
    return {held: digest(data[8 * span.start : 8 * span.stop]) for held, span in blocks.items()}


def _slabs_of(part: torch.Tensor) -> list[torch.Tensor]:
    return [part] if part.nbytes <= _BATCH_BYTES else [slab for _, slab in slabs(part, _BATCH_BYTES)]


def _blocks_of(piece: torch.Tensor) -> int:
    return -(-piece.nbytes // BLOCK_BYTES)


def _queue_sums(pieces: list[torch.Tensor], kept: GpuWorkspace, sums: torch.Tensor) -> None:
    """It gathers many pieces at a time, since a kernel for each would take longer than the sums."""
    staging, done = kept.staging, 0
    assert staging is not None
    for batch, size in _batches(pieces, len(staging)):
        blocks = staging[:size]
        if any(piece.nbytes % BLOCK_BYTES for piece in batch):
            cuda.launch(blocks.zero_)
        rooms = blocks.split([round_up(piece.nbytes, BLOCK_BYTES) for piece in batch])
        places = [
            place_in(room[: piece.nbytes], piece.dtype, piece.shape) for room, piece in zip(rooms, batch, strict=True)
        ]
        copy_pieces(places, batch)
        kept.fingerprint(blocks, sums[done : (done := done + size // BLOCK_BYTES)])


def _batches(pieces: list[torch.Tensor], most: int) -> Iterator[tuple[list[torch.Tensor], int]]:
    batch: list[torch.Tensor] = []
    size = 0
    for piece in pieces:
        length = round_up(piece.nbytes, BLOCK_BYTES)
        if size + length > most:
            yield batch, size
            batch, size = [], 0
        batch.append(piece)
        size += length
    yield batch, size


def _sums_by_the_cpu(piece: torch.Tensor) -> torch.Tensor:
    """The same sums as the other holders get, for a GPU that has no memory to spare."""
    blocks = torch.zeros(round_up(piece.nbytes, BLOCK_BYTES), dtype=torch.uint8, device="cpu")
    copy_bits(blocks[: piece.nbytes].view(piece.dtype).view(piece.shape), piece)
    return block_sums(blocks)
