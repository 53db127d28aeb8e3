"""Which ranks need the same boxes, in a form that stays small for a thousand of them."""

from array import array
from collections.abc import Iterable, Mapping, Sequence

from shardckpt.format.digests import digest
from shardckpt.host.tensors import DTYPE_NAMES, Request
from shardckpt.ranks.messages import Message
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state.tensors.subclasses import PLAIN_TYPES

Needs = Mapping[str, bytes]  # the numbers of the tensors, by the kind of request


class Circle(Message):
    ranks: Sequence[int]
    needs: Needs  # where the numbers are left out, it is all that these ranks have of that kind


def by_kind(requests: Iterable[Request]) -> dict[str, dict[int, Request]]:
    """Those that another rank could serve. One kind has one box and one dtype at its destination."""
    kinds: dict[object, dict[int, Request]] = {}
    for request in requests:
        stored, box, out = request
        if type(stored) is StoredTensor and type(out) in PLAIN_TYPES and out.dtype in DTYPE_NAMES and out.numel():
            owner = stored.layout.boxes[0][0] if stored.number < 0 else None  # each rank numbers its own anew
            kinds.setdefault((owner, box, out.dtype), {}).setdefault(stored.number, request)
    return {digest(repr(kind).encode())[:8].hex(): found for kind, found in kinds.items()}


def needs_of(kinds: Mapping[str, Iterable[int]]) -> Needs:
    return {kind: array("i", sorted(numbers)).tobytes() for kind, numbers in kinds.items()}


def circles_among(needs: Sequence[Needs]) -> list[Circle]:
    """The first rank's side. It takes the needs of all ranks."""
    holders: dict[str, dict[bytes, list[int]]] = {}
    for rank, own in enumerate(needs):
        for kind, numbers in own.items():
            holders.setdefault(kind, {}).setdefault(numbers, []).append(rank)

    circles: dict[tuple[int, ...], dict[str, bytes]] = {}
    for kind, by_numbers in holders.items():
        for ranks, numbers in _by_ranks(by_numbers).items():
            circles.setdefault(ranks, {})[kind] = numbers
    return [Circle(ranks, found) for ranks, found in sorted(circles.items()) if len(ranks) > 1]


def _by_ranks(by_numbers: dict[bytes, list[int]]) -> dict[tuple[int, ...], bytes]:
    if len(by_numbers) == 1:
        return {tuple(ranks): b"" for ranks in by_numbers.values()}
    groups = list(by_numbers.values())
    groups_with: dict[int, list[int]] = {}
    for position, numbers in enumerate(by_numbers):
        for number in array("i", numbers):
            groups_with.setdefault(number, []).append(position)

    numbers_of: dict[tuple[int, ...], list[int]] = {}
    for number, positions in groups_with.items():
        numbers_of.setdefault(tuple(positions), []).append(number)
    return {
        tuple(sorted(rank for position in positions for rank in groups[position])): array("i", numbers).tobytes()
        for positions, numbers in numbers_of.items()
    }


def requests_in(circle: Circle, kinds: Mapping[str, Mapping[int, Request]]) -> list[Request]:
    """This rank's, in an order that is the same on all."""
    return [
        kinds[kind][number]
        for kind, numbers in circle.needs.items()
        for number in (array("i", numbers) if numbers else sorted(kinds[kind]))
    ]
