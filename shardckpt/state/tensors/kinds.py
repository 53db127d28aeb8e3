"""The protocol of a framework's layout, and the questions about a tensor that depend on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from shardckpt.format import limits
from shardckpt.format.boxes import Box, Shape, whole
from shardckpt.format.values import Path
from shardckpt.host.tensors import DTYPE_NAMES, Form, Held, Holders, Pace, is_opaque, require_memory
from shardckpt.state.tensors import marks, subclasses
from shardckpt.state.tensors.marks import DECLARATION, Split
from shardckpt.text import shown

Parts = list[tuple[Box, torch.Tensor]]
Step = Callable[[], object]


class Placement(NamedTuple):
    """Which boxes of which tensor this rank holds."""

    shape: Shape  # of the whole tensor
    parts: Parts  # each box, with a view of its data
    local: torch.Tensor  # the memory that the views are of

    def within(self, split: Split | None) -> "Placement":
        """From the coordinates of a slice to those of the tensor that it is a slice of."""
        if split is None:
            return self
        parts = [
            (outer, data[inner.slices_in(box)]) for box, data in self.parts for inner, outer in split.boxes_of(box)
        ]
        return Placement(split.shape, parts, self.local)

    def held(self, path: Path, is_split: bool, holders: Holders, pace: Pace, is_trainable: bool = False) -> Held:
        for _, part in self.parts:
            require_memory(part, path)
        if len(self.shape) > limits.DIMENSIONS:
            limits.enforce(f"The number of dimensions of {shown(path)}", len(self.shape), limits.DIMENSIONS)
        boxes, data = zip(*self.parts, strict=True) if self.parts else ((), ())
        dtype = DTYPE_NAMES[self.local.dtype]
        return Held(Form(dtype, self.shape, boxes, is_split, holders, pace, self.local.device, is_trainable), data)


class TensorKind(ABC):
    """A way to spread tensors over ranks. As it stands, the tensor is an empty placeholder between steps."""

    marks: tuple[str, ...] = ()  # attributes by which a tensor of torch's own classes can be of this kind

    @abstractmethod
    def matches(self, tensor: object) -> bool: ...

    @abstractmethod
    def shape(self, tensor: Any) -> Shape:
        """Of the whole tensor."""

    @abstractmethod
    def placement(self, tensor: Any, path: Path) -> Placement:
        """Its boxes. A save reads the views, and a load fills them."""

    def holders(self, tensor: Any, usual: Holders) -> Holders:
        """`usual`, with what the framework knows of the ranks that hold the same boxes."""
        return usual

    def after_filling(self, tensor: Any) -> list[Step]:
        """Steps that drop what was computed from its present values."""
        return []


class WrapperKind(TensorKind):
    """A kind whose tensors act as whole ones and wrap this rank's part, as a DTensor does."""

    @abstractmethod
    def local_tensor(self, tensor: Any) -> torch.Tensor: ...

    @abstractmethod
    def local_elements(self, tensor: Any) -> torch.Tensor:
        """The local tensor, without a wrapper that is known to leave its values as they are."""

    @abstractmethod
    def boxes(self, tensor: Any) -> tuple[Box, ...]: ...

    @abstractmethod
    def split(self, tensor: Any) -> tuple[object, ...]:
        """Plain values that are equal on every rank, and in every job that splits it alike."""

    @abstractmethod
    def may_have_copies(self, tensor: Any) -> bool:
        """Whether another rank may have the same part of it."""

    @abstractmethod
    def device(self, tensor: Any) -> torch.device:
        """Where it gets its memory, if it is on the meta device."""

    @abstractmethod
    def wrapped_like(self, local: torch.Tensor, like: Any) -> torch.Tensor: ...

    @abstractmethod
    def empty_beside(self, like: Any, shape: Shape, dtype: torch.dtype, is_split: bool) -> torch.Tensor:
        """One of another shape on the same ranks. If it is split at all, then along the axes that it shares."""

    def wraps_a_subclass(self, tensor: Any) -> bool:
        return type(self.local_tensor(tensor)) not in subclasses.PLAIN_TYPES


class MemoryIdentity(NamedTuple):
    """Equal for tied tensors."""

    address: int  # 0 where it says nothing, as for a split tensor on a rank that has none of it
    view: object


class TensorKinds:
    """Answers for any tensor, whether or not a framework has a kind for it."""

    def __init__(self, kinds: Sequence[TensorKind]) -> None:
        self._kinds = kinds
        self.marks = frozenset((DECLARATION, *(mark for kind in kinds for mark in kind.marks)))

    def of(self, tensor: object) -> TensorKind | None:
        if type(tensor) is not torch.Tensor:
            for kind in self._kinds:
                if kind.matches(tensor):
                    return kind
        return None

    def wrapper(self, tensor: object) -> WrapperKind | None:
        if type(tensor) in subclasses.PLAIN_TYPES:
            return None
        return kind if isinstance(kind := self.of(tensor), WrapperKind) else None

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        return kind.local_elements(tensor) if (kind := self.wrapper(tensor)) else tensor

    def wraps_a_subclass(self, tensor: object) -> bool:
        return (kind := self.wrapper(tensor)) is not None and kind.wraps_a_subclass(tensor)

    def is_placeholder(self, tensor: object) -> bool:
        """Whether it is empty between steps, while its framework keeps this rank's part elsewhere."""
        return (kind := self.of(tensor)) is not None and not isinstance(kind, WrapperKind)

    def is_split(self, value: object) -> bool:
        """Whether a tensor like it would be this rank's part of a larger one too."""
        return isinstance(value, torch.Tensor) and (self.wrapper(value) is not None or marks.is_marked_sharded(value))

    def is_declared(self, tensor: torch.Tensor) -> bool:
        """Whether it is split over ranks, or each rank's own."""
        return self.of(tensor) is not None or hasattr(tensor, DECLARATION)

    def hides_its_memory(self, tensor: torch.Tensor) -> bool:
        return not self.wrapper(tensor) and is_opaque(tensor)

    def is_dense(self, tensor: torch.Tensor) -> bool:
        """Whether `hold` can describe this tensor."""
        if type(tensor) is not torch.Tensor:
            if kind := self.wrapper(tensor):
                return self.is_dense(kind.local_elements(tensor))
            if subclasses.is_marked_as_plain(tensor):
                return self.is_dense(subclasses.elements_of(tensor))
            if not isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "__tensor_flatten__"):
                return False
        return is_plain_dense(tensor)

    def shape(self, tensor: torch.Tensor) -> Shape:
        """As the model's forward pass sees it."""
        return kind.shape(tensor) if (kind := self.of(tensor)) else tuple(tensor.shape)

    def whole_shape(self, tensor: torch.Tensor, like: Any = None) -> Shape:
        """The shape that `hold` would give."""
        declared = _declaration(tensor, like)
        return declared[0] if isinstance(declared, tuple) else self.shape(tensor)

    def after_filling(self, tensor: torch.Tensor) -> list[Step]:
        return kind.after_filling(tensor) if (kind := self.of(tensor)) else []

    def hold(self, tensor: torch.Tensor, path: Path, holders: Holders = Holders(), like: Any = None) -> Held:
        """Views, never copies. Optimizer state follows the declaration of the parameter that it is `like`."""
        pace = Pace.ANY_TIME
        if isinstance(tensor, torch.nn.Parameter):
            pace = Pace.OPTIMIZER_STEP if tensor.requires_grad else Pace.FROZEN
        is_trainable = pace is Pace.OPTIMIZER_STEP
        if kind := self.of(tensor):
            placement = kind.placement(tensor, path).within(marks.split_of(tensor))
            held = placement.held(path, True, kind.holders(tensor, holders), pace, is_trainable)
            held.wrapper = tensor if isinstance(kind, WrapperKind) else None
            return held
        plain, declared = subclasses.unwrapped(tensor), _declaration(tensor, like)
        data = plain.detach() if plain.requires_grad or pace is Pace.FROZEN else plain
        placement = _as_declared(data, declared, plain)
        held = placement.held(path, isinstance(declared, tuple), holders, pace, is_trainable)
        held.wrapper = None if plain is tensor else tensor
        return held

    def memory_identity(self, tensor: torch.Tensor) -> MemoryIdentity:
        key, tensor = id(tensor), subclasses.unwrapped(tensor)
        # A wrapper's address is only its offset, which unrelated wrappers can share.
        if self.of(tensor) or is_opaque(tensor) or not (address := tensor.data_ptr()) or not tensor.numel():
            return MemoryIdentity(0, key)
        view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg(), tensor.device
        return MemoryIdentity(address, view)


def is_plain_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.dtype in DTYPE_NAMES and not tensor.is_nested


def _declaration(tensor: torch.Tensor, like: Any) -> Any:
    declared = getattr(tensor, DECLARATION, None)
    of_like = declared if like is None else getattr(like, DECLARATION, None)
    return of_like if of_like is not declared and like.shape == tensor.shape else declared


def _as_declared(data: torch.Tensor, declared: Any, local: torch.Tensor) -> Placement:
    shape: Shape = tuple(data.shape)
    box = whole(shape)
    if type(declared) is tuple:
        shape, box = declared[0], Box(declared[1], shape)
    placement = Placement(shape, [] if 0 in box.size else [(box, data)], local)
    return placement.within(declared) if type(declared) is Split else placement
