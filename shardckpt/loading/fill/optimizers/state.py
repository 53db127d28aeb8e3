"""Plans where each piece of one parameter's optimizer state is read to."""

from functools import partial
from typing import Any

import torch

from shardckpt.format.boxes import Shape
from shardckpt.format.trees import ABSENT, CONTAINERS, children, lookup
from shardckpt.format.values import Path, Tagged, Tree
from shardckpt.host.tensors import allocate, torch_dtype
from shardckpt.loading.fill.new_values import NewValues, new_value
from shardckpt.loading.fill.optimizers.pairing import Pairing
from shardckpt.loading.match.walk import Destination, Value, match
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.loading.plan.tensors import overlaps_itself
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state import pytorch
from shardckpt.state.optimizers.places import MARKED, UNSPLIT
from shardckpt.state.tensors import marks, subclasses
from shardckpt.state.tensors.axis_orders import Order, order_of
from shardckpt.state.values.leaves import is_same_part, is_saved_subclass, local_part_of, torch_name, type_name
from shardckpt.text import shown


class ParameterState(NewValues):
    """`made` has the tensor for each saved one so far, so that state which was shared is shared again.

    `was_unsplit` says whether the writer had the parameter whole, where the target does not load that itself.
    """

    def __init__(
        self,
        plan: LoadPlan,
        pairing: Pairing,
        group: dict[str, Any],
        parameter: Any,
        made: dict[int, torch.Tensor],
        was_unsplit: bool = False,
    ) -> None:
        super().__init__(plan)
        self._pairing, self._parameter, self._made = pairing, parameter, made
        self._kinds = plan.kinds
        self._wrapper = plan.kinds.wrapper(parameter)
        self._real = real = plan.tensors.real(parameter)
        self._was_unsplit = was_unsplit
        if self._kinds.is_split(real) and (weight := plan.tensors.source_of(real)):
            self._was_unsplit = not weight.sharded
        self._shape = None if torch.nn.parameter.is_lazy(real) else self._kinds.whole_shape(real)
        self._device = self._kinds.local(real).device
        self._is_opaque = self._kinds.hides_its_memory(real)
        has_address = self._shape is not None and self._kinds.is_dense(real) and not self._is_opaque
        self._address = _storage_address(self._kinds.local(real)) if has_address else 0
        self._keeps_scalars_beside = bool(group.get("fused") or group.get("capturable"))

    def take(self, live: Any, saved: Tree, path: Path) -> Value | None:
        """`live` is what the optimizer has in that place now."""
        if isinstance(saved, StoredTensor):
            if id(saved) not in self._made:
                self._made[id(saved)] = self._state_tensor(saved, live, path)
            return partial(self._made.__getitem__, id(saved))
        if is_saved_subclass(saved):
            made = self._state_subclass(saved, live, path)
            return (lambda: marks.per_rank(made())) if MARKED in self._pairing.places_of(path) else made
        if type(saved) in CONTAINERS and (live is ABSENT or live is None or type(live) in CONTAINERS):
            return None
        new = match(live, saved, path, self.in_object())
        return lambda: value.to(self._device) if isinstance(value := new(), torch.Tensor) else value

    def in_object(self) -> Destination:
        return _HelperParts(self.plan, self)

    def is_to_be_split(self, saved: Tree) -> bool:
        """What a split model's optimizer kept whole stays whole."""
        if not self._wrapper:
            return False
        if not isinstance(saved, StoredTensor):
            return local_part_of(saved) is not ABSENT
        return saved.sharded or (saved.shape == self._shape != () and self._was_unsplit)

    def _state_tensor(self, saved: StoredTensor, current: Any, path: Path) -> torch.Tensor:
        plan, real = self.plan, self._real
        dtype, shape = self._dtype_for(saved, path), self._shape_for(saved, path)
        order = plan.reads.axis_orders.get(id(saved))
        if order and self._kinds.is_declared(real) and shape == self._shape:
            order = None
        # State of another shape is no part of a larger tensor, even where it is shaped like this rank's part.
        like = self._real if shape == self._shape and not self._stays_whole(saved, path) else None
        fits = self._can_take(current, dtype, shape, like) and (order is None or order == order_of(current))
        if fits and plan.tensors.claim(current, saved):
            tensor = current
        else:
            tensor = self._new_tensor(saved, dtype, shape, order, path)
            plan.tensors.note_source(tensor, saved)
            plan.reads.note_new(self._kinds.local(tensor))
        held = self._kinds.hold(tensor, path, like=like)
        plan.tensors.read_into(held, saved, path, plan.tensors.may_resize(self._parameter), clear=True)
        if MARKED in self._pairing.places_of(path) and not hasattr(tensor, marks.DECLARATION):
            plan.steps.append(partial(marks.per_rank, tensor))
        return tensor

    def _stays_whole(self, saved: StoredTensor, path: Path) -> bool:
        """A rank's own tensor is no part of another, unless it is a plain model's state."""
        is_own = self.plan.view.is_own(saved) and not (saved.sharded or self._was_unsplit)
        return self._kinds.is_split(self._real) and (is_own or UNSPLIT in self._pairing.places_of(path))

    def _new_tensor(
        self, saved: StoredTensor, dtype: torch.dtype, shape: Shape, order: Order | None, path: Path
    ) -> torch.Tensor:
        real = self._real
        if order or (shape and self._stays_whole(saved, path)):
            return allocate(torch_name(dtype), shape, self._device, order)
        if shape and shape == self._shape and (self._kinds.is_dense(real) or self._kinds.wrapper(real)):
            return self._empty_like_parameter(dtype)
        if saved.sharded and self._wrapper:
            return self._wrapper.empty_beside(real, shape, dtype, is_split=len(saved.layout.boxes) > 1)
        is_beside = bool(shape) or self._keeps_scalars_beside or (saved.device != "cpu" and path[-1] != "step")
        return torch.empty(shape, dtype=dtype, device=self._device if is_beside else "cpu")

    def _empty_like_parameter(self, dtype: torch.dtype) -> torch.Tensor:
        real = self._real
        if self._is_opaque:
            return torch.empty(real.shape, dtype=dtype, device=self._device)
        if self._kinds.is_dense(real) and not self._kinds.wraps_a_subclass(real):
            return torch.empty_like(subclasses.unwrapped(real), dtype=dtype, requires_grad=False)
        assert self._wrapper
        return self._wrapper.empty_beside(real, tuple(real.shape), dtype, is_split=True)

    def _can_take(self, current: Any, dtype: torch.dtype, shape: Shape, like: Any) -> bool:
        """Existing state is filled in place, since a captured CUDA graph holds it by its address."""
        return (
            isinstance(current, torch.Tensor)
            and current.dtype == dtype
            and self._kinds.is_dense(current)
            and not (current.is_meta or isinstance(current, torch.nn.Parameter) or overlaps_itself(current))
            and self._kinds.whole_shape(current, like) == shape
            and not (self._address and _storage_address(self._kinds.local(current)) == self._address)
        )

    def _dtype_for(self, saved: StoredTensor, path: Path) -> torch.dtype:
        """State that had the dtype of the tensor that it stepped takes that of the one it steps now."""
        own, now = torch_dtype(saved.dtype), self._parameter.dtype
        if own == now or path[-1] == "step" or not (own.is_floating_point and now.is_floating_point):
            return own
        stepped = self._pairing.stepped(self._parameter)
        return now if stepped and stepped[0] == torch_name(own) else own

    def _shape_for(self, saved: StoredTensor, path: Path) -> Shape:
        """On a resize, each axis that was as long as the parameter's follows it."""
        stepped = self._pairing.stepped(self._parameter) if self.plan.tensors.may_resize(self._parameter) else None
        if not stepped or self._shape is None or len(stepped[1]) != len(self._shape):
            return saved.shape
        changes = list(zip(stepped[1], self._shape, strict=True))
        if len(saved.shape) == len(changes):
            return tuple(new if size == old else size for size, (old, new) in zip(saved.shape, changes, strict=True))
        if saved.shape and any(old != new for old, new in changes):
            self.plan.findings.problems.append(_cannot_follow(path))
        return saved.shape

    def _state_subclass(self, saved: Tagged, current: Any, path: Path) -> Value:
        plan, real = self.plan, self._real
        if plan.tensors.may_resize(self._parameter):
            stepped = self._pairing.stepped(self._parameter)
            if not stepped or stepped[1] != self._shape:
                plan.findings.problems.append(_cannot_follow(path))
        if self._is_alike(current, saved):
            plan.tensors.fill(current, saved, path)
            return lambda: current
        name, inner, context = (lookup(saved.value, (field,)) for field in ("type", "tensors", "context"))
        if (wrapper := self._wrapper) and name == type_name(real):
            if not is_same_part(real, wrapper, saved):
                plan.findings.problems.append(
                    f"{shown(path)}: it cannot be resharded, and its parameter is now split otherwise"
                )
            local = self._inner(local_part_of(saved), path)
            return lambda: wrapper.wrapped_like(local(), self._parameter)
        kind = pytorch.declared_safe(name)
        if kind is None:
            plan.findings.problems.append(
                f"{shown(path)}: it is a {shown([name])}, and the optimizer has none to fill. Take one step before "
                "loading, or pass that class to torch.serialization.add_safe_globals"
            )
        tensors = {key: self._inner(part, (*path, key)) for key, part in children(inner)}
        settings = new_value(plan, context, path)
        local_part = self._kinds.local(real)
        size, stride = local_part.shape, local_part.stride()
        return lambda: kind.__tensor_unflatten__(
            {key: part() for key, part in tensors.items()}, settings(), size, stride
        )

    def _is_alike(self, current: Any, saved: Tagged) -> bool:
        if not self.plan.tensors.is_same_subclass(current, saved):
            return False
        # After a reshard, a part may be quantized that the optimizer itself leaves plain, or the reverse.
        return self._kinds.wraps_a_subclass(current) == (type(local_part_of(saved)) is Tagged)

    def _inner(self, saved: Tree, path: Path) -> Value:
        if is_saved_subclass(saved):
            return self._state_subclass(saved, ABSENT, path)
        if isinstance(saved, StoredTensor):
            self.plan.reads.new_tensor(saved, self._device)
        return new_value(self.plan, saved, path)


class _HelperParts(NewValues):
    """Inside a helper object, only what has to be split like the parameter is treated as state."""

    def __init__(self, plan: LoadPlan, state: ParameterState) -> None:
        super().__init__(plan)
        self._state = state

    def take(self, live: Any, saved: Tree, path: Path) -> Value | None:
        if self._state.is_to_be_split(saved):
            return self._state.take(ABSENT, saved, path)
        return super().take(live, saved, path)


def _cannot_follow(path: Path) -> str:
    return f"{shown(path)}: it is not laid out like its parameter, so it cannot be resized. Name it in skip="


def _storage_address(tensor: torch.Tensor) -> int:
    return subclasses.unwrapped(tensor).untyped_storage().data_ptr()
