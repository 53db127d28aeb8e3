"""Reshards the state of TorchAO's low-bit optimizers, which each rank quantizes in blocks of its own part."""

import sys
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from shardckpt.checkpoint.view import Withheld
from shardckpt.format import names
from shardckpt.format.boxes import Box, Shape, checked_shape, cover_the_same, intersect, tiles, whole
from shardckpt.format.envelope import parsing, typed
from shardckpt.format.trees import ABSENT, lookup
from shardckpt.format.values import Path, Tagged, Tree
from shardckpt.host.tensors import Request, allocate
from shardckpt.loading.hooks import LoadHooks
from shardckpt.loading.match.walk import Planned, Value
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.shards.reading.stored import StoredTensor, local_part
from shardckpt.state import pytorch
from shardckpt.state.framework import Framework
from shardckpt.state.values.leaves import BOXES, is_same_part, is_saved_subclass, local_part_of, untagged
from shardckpt.text import shown

LOW_BIT_STATES = (
    "torchao.optim.subclass_8bit.OptimState8bit",
    "torchao.optim.subclass_4bit.OptimState4bit",
    "torchao.optim.subclass_fp8.OptimStateFp8",
)
# These inner tensors of such a state follow its elements in row-major order, along their first axis.
BLOCKWISE = ("codes", "scale")


def low_bit_shape(codes: Shape, settings: list[Any]) -> Shape:
    """4-bit codes are flat, so that state has its shape among its settings."""
    return next((tuple(setting) for setting in settings if isinstance(setting, tuple)), codes)


def low_bit_settings_for(shape: Shape, dtype: torch.dtype, settings: list[Any]) -> list[Any]:
    """The dtype is only the one that it shows, which is its parameter's."""
    changed = {torch.Size: torch.Size(shape), tuple: torch.Size(shape), torch.dtype: dtype}
    return [changed.get(type(setting), setting) for setting in settings]


class _Quantized(NamedTuple):
    kind: Any
    tensors: dict[str, StoredTensor]
    settings: list[Any]

    @property
    def shape(self) -> Shape:
        return low_bit_shape(self.tensors["codes"].shape, self.settings)

    def rebuilt(self, tensors: dict[str, torch.Tensor], shape: Shape, dtype: torch.dtype) -> Any:
        return self.kind.__tensor_unflatten__(tensors, low_bit_settings_for(shape, dtype, self.settings))


_Parts = dict[Box, _Quantized | StoredTensor]  # the optimizer leaves a part plain whose size does not suit its blocks


class LowBitOptimizers(Framework, LoadHooks):
    def parameter_state(
        self, plan: LoadPlan, parameter: torch.Tensor, fields: dict[Any, Tree], path: Path
    ) -> dict[Any, Tree]:
        if "torchao.optim" not in sys.modules:
            return fields
        resharding = _Resharding(plan, path[:-2])
        return {name: resharding.of(parameter, saved, (*path, name)) or saved for name, saved in fields.items()}

    def subclass(self, plan: LoadPlan, saved: Tree) -> torch.Tensor | None:
        return _whole_state(plan, saved)


class _Resharding:
    def __init__(self, plan: LoadPlan, path: Path) -> None:
        self._plan, self._kinds, self._path = plan, plan.kinds, path

    def of(self, parameter: Any, saved: Tree, path: Path) -> Planned | None:
        """None leaves it to the usual path, which loads it as it was saved or refuses it."""
        plan = self._plan
        if type(saved) is not Tagged and plan.renaming.origin(path) not in plan.view.checkpoint.copies:
            return None
        if torch.nn.parameter.is_lazy(real := plan.tensors.real(parameter)):
            return None
        wrapper = self._kinds.wrapper(real)
        boxes = wrapper.boxes(real) if wrapper else (whole(tuple(real.shape)),)
        if len(boxes) > 1 or not real.dim() or (self._kinds.is_declared(real) and not wrapper):
            return None
        with parsing(plan.view.checkpoint.folder / names.MANIFEST):
            parts = self._saved_parts(saved, real, boxes, path)
        if not any(isinstance(part, _Quantized) for part in parts.values()):
            return None
        if not tiles(list(parts), whole(tuple(real.shape))):
            return None
        local = self._local_state(parts, real, boxes)
        return Planned((lambda: wrapper.wrapped_like(local(), parameter)) if wrapper else local)

    def _local_state(self, parts: _Parts, real: torch.Tensor, boxes: tuple[Box, ...]) -> Value:
        """This rank's box, from the saved parts that overlap it."""
        like = self._kinds.local(real)
        box = boxes[0] if boxes else whole(tuple(like.shape))
        parts = {at: parts[at] for at in sorted(parts) if intersect(at, box)}
        return self._by_blocks(parts, box, like) or self._by_values(parts, box, like.device)

    def _saved_parts(self, saved: Tree, real: Any, boxes: tuple[Box, ...], path: Path) -> _Parts:
        """Empty where this rank's own is what it needs."""
        view, wrapper, shape = self._plan.view, self._kinds.wrapper(real), tuple(real.shape)
        if wrapper and (state := _quantized(saved)) and state.shape == shape:
            return {whole(shape): state}
        if isinstance(saved, StoredTensor):
            if not saved.sharded or cover_the_same(saved.boxes, boxes):
                return {}
        elif type(saved) is not Withheld:
            if local_part_of(saved) is ABSENT or (wrapper and is_same_part(real, wrapper, saved)):
                return {}
        if (origin := self._plan.renaming.origin(path)) not in view.checkpoint.copies:
            return _part_in(saved, shape)
        return self._parts_of_all_ranks(origin, shape)

    def _parts_of_all_ranks(self, origin: Path, shape: Shape) -> _Parts:
        view = self._plan.view
        by_box: dict[Box, dict[int, Any]] = {}
        for rank, value in view.all_values(origin):
            for box, part in _part_in(value, shape).items():
                by_box.setdefault(box, {})[rank] = part
        # Where several ranks had each box, those that come equally late belong together.
        turn = next((list(each).index(view.rank) for each in by_box.values() if view.rank in each), 0)
        return {box: list(each.values())[turn % len(each)] for box, each in by_box.items()}

    def _by_blocks(self, parts: _Parts, box: Box, like: torch.Tensor) -> Value | None:
        """The saved codes and scales themselves. None unless the box is made of whole blocks."""
        quantized = {at: part for at, part in parts.items() if isinstance(part, _Quantized)}
        if len(quantized) < len(parts) or len({_form_of(part) for part in quantized.values()}) != 1:
            return None
        pieces = {
            name: [(part.tensors[name], _share_of(part.tensors[name], at, box)) for at, part in quantized.items()]
            for name in BLOCKWISE
        }
        if not all(share for each in pieces.values() for _, share in each):
            return None
        first, device, dtype = next(iter(quantized.values())), like.device, like.dtype
        tensors = {
            name: self._joined(pieces[name], device) if name in pieces else self._plan.reads.new_tensor(stored, device)
            for name, stored in first.tensors.items()
        }
        return lambda: first.rebuilt(tensors, box.size, dtype)

    def _joined(self, pieces: list[tuple[StoredTensor, Any]], device: torch.device) -> torch.Tensor:
        lengths, first = [share.size[0] for _, share in pieces], pieces[0][0]
        out = allocate(first.dtype, (sum(lengths), *first.shape[1:]), device)
        self._plan.reads.requests += (Request(*piece, to) for piece, to in zip(pieces, out.split(lengths), strict=True))
        return out

    def _by_values(self, parts: _Parts, box: Box, device: torch.device) -> Value:
        """Plain float32, which the optimizer takes too. Other blocks or a narrower dtype would round the values."""
        plan = self._plan
        out = allocate("float32", box.size, device)
        staged = []
        for at, part in parts.items():
            overlap = intersect(at, box)
            assert overlap
            to, source = out[overlap.slices_in(box)], overlap.slices_in(at)
            if isinstance(part, StoredTensor):
                plan.reads.requests.append(Request(part, Box(tuple(axis.start for axis in source), overlap.size), to))
            else:
                tensors = {name: plan.reads.new_tensor(stored, device) for name, stored in part.tensors.items()}
                staged.append((to, part, tensors, source))
        warning = (
            f"{shown(self._path)}: the new split cuts through the blocks of some quantized state, "
            "which is kept in float32 from now on and takes more memory."
        )
        if staged:
            plan.findings.warn_once(warning)

        def value() -> torch.Tensor:
            for to, part, tensors, source in staged:
                to.copy_(part.rebuilt(tensors, part.shape, out.dtype).dequantize()[source])
            return out

        return value


def _whole_state(plan: LoadPlan, saved: Tree) -> torch.Tensor | None:
    """Such state as it was saved, for an optimizer that may have none yet. None for any other value."""
    with parsing(plan.view.checkpoint.folder / names.MANIFEST):
        if not (state := _quantized(saved)):
            return None
        tensors = {name: plan.reads.new_tensor(stored) for name, stored in state.tensors.items()}
        return state.kind.__tensor_unflatten__(tensors, state.settings)


def _part_in(saved: Tree, shape: Shape) -> _Parts:
    """One writer's part. Empty unless that is a single recorded box of a tensor of this shape."""
    if isinstance(saved, StoredTensor):
        return {saved.boxes[0]: local_part(saved)} if saved.shape == shape and len(saved.boxes) == 1 else {}
    local = local_part_of(saved)
    part = local if isinstance(local, StoredTensor) else _quantized(local)
    if not part or lookup(saved.value, ("context", 0)) != shape:
        return {}
    boxes = [Box(*map(checked_shape, box)) for box in saved.value.get(BOXES, ())]
    return {boxes[0]: part} if [box.size for box in boxes] == [part.shape] else {}


def _quantized(saved: Tree) -> _Quantized | None:
    name = lookup(saved.value, ("type",)) if is_saved_subclass(saved) else None
    if name not in LOW_BIT_STATES or (kind := pytorch.declared_safe(name)) is None:
        return None
    tensors = {key: typed(tensor, StoredTensor) for key, tensor in typed(saved.value["tensors"], dict).items()}
    if not all(tensors[key].shape for key in BLOCKWISE):
        raise ValueError("quantized state has no rows")
    return _Quantized(kind, tensors, typed(untagged(saved.value["context"]), list))


def _form_of(part: _Quantized) -> tuple[Any, ...]:
    """Equal for parts whose blocks can be joined."""
    inner = map(part.tensors.__getitem__, BLOCKWISE)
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
