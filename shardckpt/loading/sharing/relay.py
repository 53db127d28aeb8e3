"""Divides a circle's reads among its ranks, and passes what each has read around."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import zip_longest
from typing import NamedTuple

import torch

from shardckpt.format.boxes import cut
from shardckpt.format.digests import DIGEST_BYTES, digest
from shardckpt.format.shard import round_up
from shardckpt.host.buffers import SHARD_BYTES, SlotPool
from shardckpt.host.tensors import DTYPE_NAMES, Request, copy_bits, tensor_in
from shardckpt.loading.sharing.needs import Circle, by_kind, requests_in
from shardckpt.ranks.ring import Ring
from shardckpt.ranks.team import Team

FEWEST_BYTES = 256 << 10  # less is quicker to read on every rank
BLOCK_BYTES = 8 << 20  # of one message
_ALIGNMENT = 16

Block = list[Request]


class _Round(NamedTuple):
    """One circle's work."""

    name: str
    ranks: Sequence[int]
    shares: list[list[Block]]  # of each of those ranks


class Relay:
    """`own` are the requests that this rank reads. `run` fills the `others`."""

    def __init__(self, team: Team, requests: Sequence[Request], circles: Sequence[Circle]) -> None:
        self._team = team
        self._rounds: list[_Round] = []
        self.others: list[Request] = []
        kinds, own = by_kind(requests), {id(request): request for request in requests}
        for number, circle in enumerate(circles):
            shared = requests_in(circle, kinds) if team.rank in circle.ranks else []
            if sum(request.out.nbytes for request in shared) <= FEWEST_BYTES:
                continue
            shares = _shares(shared, len(circle.ranks))
            self._rounds.append(_Round(f"relay{number}", circle.ranks, [list(_blocks(share)) for share in shares]))
            for request in shared:
                del own[id(request)]
            for rank, share in zip(circle.ranks, shares, strict=True):
                if rank == team.rank:
                    own.update((id(part), part) for part in share)
                else:
                    self.others += share
        self.own = list(own.values())

    def run(self, slots: SlotPool) -> str | None:
        """Returns what went wrong, if anything has. Every rank then reads the `others` by itself."""
        try:
            with slots.window() as first, slots.window() as second:
                for name, ranks, shares in self._rounds:
                    with closing(Ring(self._team, name, ranks)) as ring:
                        _pass_around(ring, shares, first.view, second.view)
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        return None


def _shares(requests: list[Request], count: int) -> list[list[Request]]:
    """Neighbours in a shard go to one rank, since a chunk that two ranks need is read by both."""
    ordered = sorted(requests, key=lambda request: (request.tensor.layout.boxes[0][0], request.tensor.number))
    sizes = [request.out.nbytes for request in ordered]
    least = max(BLOCK_BYTES, min(max(sizes), SHARD_BYTES))
    readers = max(1, min(count, sum(sizes) // least))
    shares: list[list[Request]] = [[] for _ in range(count)]
    done, total = 0, sum(sizes)
    for request in ordered:
        for part in _parts(request):
            shares[done * readers // total * count // readers].append(part)
            done += part.out.nbytes
    return shares


def _parts(request: Request) -> Iterator[Request]:
    stored, box, out = request
    if out.nbytes <= BLOCK_BYTES:
        yield request
        return
    for part in cut(box, BLOCK_BYTES // out.element_size()):
        yield Request(stored, part, out.detach()[part.slices_in(box)])


def _blocks(share: list[Request]) -> Iterator[Block]:
    block: Block = []
    size = 0
    for part in share:
        if size + _room_for(part) > BLOCK_BYTES + _ALIGNMENT:
            yield block
            block, size = [], 0
        block.append(part)
        size += _room_for(part)
    if block:
        yield block


def _room_for(part: Request) -> int:
    return round_up(part.out.nbytes, _ALIGNMENT)


def _pass_around(ring: Ring, shares: list[list[Block]], outgoing: memoryview, incoming: memoryview) -> None:
    """In each turn, one block of every rank goes all the way round."""
    for blocks in zip_longest(*shares):
        message = _packed(blocks[ring.position], outgoing) if blocks[ring.position] else None
        for hop in range(1, ring.size):
            block = blocks[(ring.position - hop) % ring.size]
            arrival = incoming[: sum(map(_room_for, block)) + DIGEST_BYTES] if block else None
            ring.pass_on(message, arrival)
            if arrival:
                _unpack(block, arrival)
            message, outgoing, incoming = arrival, incoming, outgoing


def _places(block: Block, memory: memoryview) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    offset = 0
    for part in block:
        yield part.out.detach(), tensor_in(memory, offset, DTYPE_NAMES[part.out.dtype], tuple(part.out.shape))
        offset += _room_for(part)


def _packed(block: Block, memory: memoryview) -> memoryview:
    for live, place in _places(block, memory):
        copy_bits(place, live)
    size = sum(map(_room_for, block))
    memory[size : size + DIGEST_BYTES] = digest(memory[:size])
    return memory[: size + DIGEST_BYTES]


def _unpack(block: Block, message: memoryview) -> None:
    if digest(message[:-DIGEST_BYTES]) != message[-DIGEST_BYTES:]:
        raise RuntimeError("the network has changed some bytes")
    for live, place in _places(block, message):
        copy_bits(live, place)
