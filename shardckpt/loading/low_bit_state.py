"""Reshards the state of TorchAO's low-bit optimizers, which each rank quantizes in blocks of its own part."""

from fractions import Fraction
from typing import Any, NamedTuple

import torch

from shardckpt.format import names
from shardckpt.format.boxes import Box, Shape, checked_shape, intersect, tiles, whole
from shardckpt.format.envelope import parsing, typed
from shardckpt.format.values import ABSENT, PER_RANK, Path, Tagged, Tree, lookup
from shardckpt.host.tensors import Request, allocate
from shardckpt.loading.plan import LoadPlan, Planned, Value
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state import placement
from shardckpt.state.frameworks import dtensor, pytorch, questions, torchao
from shardckpt.state.leaves import BOXES, is_same_part, is_saved_subclass, local_part_of, untagged
from shardckpt.text import shown


class _Quantized(NamedTuple):
    kind: Any
    tensors: dict[str, StoredTensor]
    settings: list[Any]

    @property
    def shape(self) -> Shape:
        return torchao.low_bit_shape(self.tensors["codes"].shape, self.settings)

    def rebuilt(self, tensors: dict[str, torch.Tensor], shape: Shape, dtype: torch.dtype) -> Any:
        return self.kind.__tensor_unflatten__(tensors, torchao.low_bit_settings_for(shape, dtype, self.settings))


_Parts = dict[Box, _Quantized | StoredTensor]  # the optimizer leaves a part plain whose size does not suit its blocks


class LowBitState:
    def __init__(self, plan: LoadPlan, path: Path) -> None:
        self._plan, self._path = plan, path

    def resharded(self, parameter: Any, fields: Tree, path: Path) -> Tree:
        """A parameter's saved state, with Planned in the place of each such field that was split otherwise."""
        if not isinstance(fields, dict) or Tagged not in map(type, fields.values()):
            return fields
        return {name: self._field(parameter, saved, (*path, name)) or saved for name, saved in fields.items()}

    def _field(self, parameter: Any, saved: Tree, path: Path) -> Planned | None:
        """None leaves it to the usual path, which loads it as it was saved or refuses it."""
        if type(saved) is not Tagged or torch.nn.parameter.is_lazy(real := self._plan.real(parameter)):
            return None
        is_split = questions.is_facade(real)
        boxes = dtensor.boxes_of(real) if is_split else (whole(tuple(real.shape)),)
        if len(boxes) > 1 or not real.dim() or (placement.is_declared(real) and not is_split):
            return None
        with parsing(self._plan.checkpoint.folder / names.MANIFEST):
            parts = self._saved_parts(saved, real, path)
        if not parts or not tiles(list(parts), whole(tuple(real.shape))):
            return None
        like = questions.behind_facade(real)
        box = boxes[0] if boxes else whole(tuple(like.shape))
        parts = {at: parts[at] for at in sorted(parts) if intersect(at, box)}
        local = self._by_blocks(parts, box, like) or self._by_values(parts, box, like.device)
        return Planned((lambda: dtensor.wrapped_like(local(), parameter)) if is_split else local)

    def _saved_parts(self, saved: Tagged, real: Any, path: Path) -> _Parts:
        """Empty where this rank's own is what it needs."""
        plan, is_split, shape = self._plan, questions.is_facade(real), tuple(real.shape)
        if is_split and (state := _quantized(saved)) and state.shape == shape:
            return {whole(shape): state}
        own = plan.own_value(path) if saved == PER_RANK else saved
        if own is not ABSENT and (local_part_of(own) is ABSENT or (is_split and is_same_part(real, own))):
            return {}
        if saved != PER_RANK:
            return _part_in(saved, shape)
        parts: _Parts = {}
        for rank in range(plan.checkpoint.ranks):
            parts |= _part_in(plan.value_of_rank(rank, path), shape)
        return parts

    def _by_blocks(self, parts: _Parts, box: Box, like: torch.Tensor) -> Value | None:
        """The saved codes and scales themselves. None unless the box is made of whole blocks."""
        quantized = {at: part for at, part in parts.items() if isinstance(part, _Quantized)}
        if len(quantized) < len(parts) or len({_form_of(part) for part in quantized.values()}) != 1:
            return None
        pieces = {
            name: [(part.tensors[name], _share_of(part.tensors[name], at, box)) for at, part in quantized.items()]
            for name in torchao.BLOCKWISE
        }
        if not all(share for each in pieces.values() for _, share in each):
            return None
        first, device, dtype = next(iter(quantized.values())), like.device, like.dtype
        tensors = {
            name: self._joined(pieces[name], device) if name in pieces else self._plan.new_tensor(stored, device)
            for name, stored in first.tensors.items()
        }
        return lambda: first.rebuilt(tensors, box.size, dtype)

    def _joined(self, pieces: list[tuple[StoredTensor, Any]], device: torch.device) -> torch.Tensor:
        lengths, first = [share.size[0] for _, share in pieces], pieces[0][0]
        out = allocate(first.dtype, (sum(lengths), *first.shape[1:]), device)
        self._plan.requests += (Request(*piece, to) for piece, to in zip(pieces, out.split(lengths), strict=True))
        return out

    def _by_values(self, parts: _Parts, box: Box, device: torch.device) -> Value:
        """Plain float32, which the optimizer takes too. Other blocks or a narrower dtype would round the values."""
        plan, out, staged = self._plan, allocate("float32", box.size, device), []
        for at, part in parts.items():
            overlap = intersect(at, box)
            assert overlap
            to, source = out[overlap.slices_in(box)], overlap.slices_in(at)
            if isinstance(part, StoredTensor):
                plan.requests.append(Request(part, Box(tuple(axis.start for axis in source), overlap.size), to))
            else:
                tensors = {name: plan.new_tensor(stored, device) for name, stored in part.tensors.items()}
                staged.append((to, part, tensors, source))
        warning = (
            f"{shown(self._path)}: the new split cuts through the blocks of some quantized state, "
            "which is kept in float32 from now on and takes more memory."
        )
        if staged and warning not in plan.warnings:
            plan.warnings.append(warning)

        def value() -> torch.Tensor:
            for to, part, tensors, source in staged:
                to.copy_(part.rebuilt(tensors, part.shape, out.dtype).dequantize()[source])
            return out

        return value


def whole_low_bit_state(plan: LoadPlan, saved: Tree) -> torch.Tensor | None:
    """Such state as it was saved, for an optimizer that may have none yet. None for any other value."""
    with parsing(plan.checkpoint.folder / names.MANIFEST):
        if not (state := _quantized(saved)):
            return None
        tensors = {name: plan.new_tensor(stored) for name, stored in state.tensors.items()}
        return state.kind.__tensor_unflatten__(tensors, state.settings)


def _part_in(saved: Tree, shape: Shape) -> _Parts:
    """One writer's part. Empty unless that is a single recorded box of a tensor of this shape."""
    local = local_part_of(saved)
    part = local if isinstance(local, StoredTensor) else _quantized(local)
    if not part or lookup(saved.value, ("context", 0)) != shape:
        return {}
    boxes = [Box(*map(checked_shape, box)) for box in saved.value.get(BOXES, ())]
    return {boxes[0]: part} if [box.size for box in boxes] == [part.shape] else {}


def _quantized(saved: Tree) -> _Quantized | None:
    name = lookup(saved.value, ("type",)) if is_saved_subclass(saved) else None
    if name not in torchao.LOW_BIT_STATES or (kind := pytorch.declared_safe(name)) is None:
        return None
    tensors = {key: typed(tensor, StoredTensor) for key, tensor in typed(saved.value["tensors"], dict).items()}
    if not all(tensors[key].shape for key in torchao.BLOCKWISE):
        raise ValueError("quantized state has no rows")
    return _Quantized(kind, tensors, typed(untagged(saved.value["context"]), list))


def _form_of(part: _Quantized) -> tuple[Any, ...]:
    """Equal for parts whose blocks can be joined."""
    inner = map(part.tensors.__getitem__, torchao.BLOCKWISE)
    return part.kind, *((each.dtype, each.shape[1:], Fraction(each.shape[0], part.shape[0])) for each in inner)


def _share_of(inner: StoredTensor, part: Box, box: Box) -> Box | None:
    """What of a part's inner tensor lies in the box. None unless that is whole rows and whole entries."""
    overlap = intersect(part, box)
    if not overlap or not overlap.size[1:] == part.size[1:] == box.size[1:]:
        return None
    per_row = Fraction(inner.shape[0], part.size[0])
    start, length = (overlap.offset[0] - part.offset[0]) * per_row, overlap.size[0] * per_row
    if start.denominator > 1 or length.denominator > 1:
        return None
    rest = whole(inner.shape[1:])
    return Box((int(start), *rest.offset), (int(length), *rest.size))
