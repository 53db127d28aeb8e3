"""Cuts the flat tensors of ZeRO's ranks into parameters."""

from collections.abc import Iterator
from itertools import accumulate
from math import prod
from typing import Any

from shardckpt.conversion.readers.zero.part import is_same
from shardckpt.conversion.tensors import Assembled, Derived, FileTensor
from shardckpt.format.boxes import Shape
from shardckpt.format.envelope import natural
from shardckpt.format.trees import ABSENT, tensors_in
from shardckpt.format.values import TensorLeaf
from shardckpt.frameworks.deepspeed.masters import MOMENTUM

_MOST_PADDING = 256
_Stretches = list[tuple[int, int, int]]  # (rank, start, count)


class NotByParameterError(Exception):
    """The optimizer has state that belongs to a rank's partition as a whole."""


class FlatGroup:
    """The parameters of one master, over the ranks that share it. `shapes` are as they lie in it."""

    def __init__(
        self, shapes: dict[str, Shape], transposed: set[str], masters: list[FileTensor], is_stage3: bool, paddings: Any
    ) -> None:
        self._shapes, self._transposed, self._masters = shapes, transposed, masters
        places = _stage3_places(shapes, len(masters)) if is_stage3 else _flat_places(shapes, masters, paddings)
        self._places = dict(zip(shapes, places, strict=True))
        self._is_stage3 = is_stage3

    def cut(self, flats: list[FileTensor]) -> dict[str, TensorLeaf]:
        found = {
            name: Assembled.from_flat(
                self._shapes[name], [(flats[rank], start, count) for rank, start, count in stretches or [(0, 0, 0)]]
            )
            for name, stretches in self._places.items()
        }
        return {name: each.transposed() if name in self._transposed else each for name, each in found.items()}

    def state(self, states: list[dict[str, Any]], uses_muon: bool) -> dict[str, dict[str, Any]]:
        """From each rank's state of its master to each parameter's."""
        by_name: dict[str, dict[str, Any]] = {name: {} for name in self._shapes}
        for field in dict.fromkeys(field for state in states for field in state):
            values = [state.get(field, ABSENT) for state in states]
            for name, value in self._field(field, values, uses_muon).items():
                by_name[name][field] = value
        return by_name

    def _field(self, field: str, values: list[Any], uses_muon: bool) -> dict[str, Any]:
        first = values[0]
        if uses_muon and field == MOMENTUM and (matrices := self._whole_matrices(values)):
            return matrices
        if isinstance(first, TensorLeaf) and first.shape and field != "step":
            if not all(map(self._is_like_master, values, self._masters)):
                raise NotByParameterError
            return self.cut(values)
        return self._for_each_parameter(field, values)

    def _for_each_parameter(self, field: str, values: list[Any]) -> dict[str, Any]:
        """A value of the master as a whole, such as its step."""
        first = values[0]
        if first is ABSENT or (not isinstance(first, TensorLeaf) and any(tensors_in(first))):
            raise NotByParameterError
        if field != "step" and not all(is_same(first, value) for value in values[1:]):
            raise NotByParameterError
        # A copy of its own for each, or the parameters' steps would be tied.
        return {name: Derived(first.dtype, first) if isinstance(first, TensorLeaf) else first for name in self._shapes}

    def _is_like_master(self, value: Any, master: FileTensor) -> bool:
        """The file's masters lack the padding at their end, which the state has."""
        longest = self._masters[0].shape[0] + _MOST_PADDING * len(self._masters)
        return isinstance(value, FileTensor) and len(value.shape) == 1 and master.shape[0] <= value.shape[0] <= longest

    def _whole_matrices(self, values: list[Any]) -> dict[str, TensorLeaf] | None:
        """Below stage 3, Muon keeps all of each matrix that a partition touches. None where the sizes say otherwise."""
        copies: dict[str, list[tuple[int, int]]] = {}
        sizes = [0] * len(values)
        for name, stretches in self._places.items():
            for rank, _, _ in stretches:
                copies.setdefault(name, []).append((rank, sizes[rank]))
                sizes[rank] += prod(self._shapes[name])
        if self._is_stage3 or any(size and value.shape != (size,) for size, value in zip(sizes, values, strict=True)):
            return None
        matrices: dict[str, TensorLeaf] = {}
        for name, places in copies.items():
            shape = self._shapes[name]
            first, *others = (Assembled.from_flat(shape, [(values[rank], at, prod(shape))]) for rank, at in places)
            if not all(is_same(first, other) for other in others):
                raise NotByParameterError
            matrices[name] = first
        return matrices


def _stage3_places(shapes: dict[str, Shape], ranks: int) -> Iterator[_Stretches]:
    """Every rank has an equal, padded share of each parameter."""
    start = 0
    for shape in shapes.values():
        share = -(-prod(shape) // ranks)
        yield [(rank, start, share) for rank in range(ranks)]
        start += share


def _flat_places(shapes: dict[str, Shape], masters: list[FileTensor], paddings: Any) -> Iterator[_Stretches]:
    """The parameters follow each other in one buffer, which is cut into the ranks' partitions."""
    bounds = list(accumulate((master.shape[0] for master in masters), initial=0))
    start = 0
    for shape, padding in zip(shapes.values(), paddings or [0] * len(shapes), strict=True):
        stop = start + prod(shape)
        spans = (
            (rank, max(start, low), min(stop, high))
            for rank, (low, high) in enumerate(zip(bounds, bounds[1:], strict=False))
        )
        yield [(rank, low - bounds[rank], high - low) for rank, low, high in spans if low < high]
        start = stop + natural(padding)
    if abs(bounds[-1] - start) >= _MOST_PADDING * len(masters):
        raise ValueError("the partitions do not have the size of the parameters")
