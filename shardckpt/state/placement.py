"""Which boxes of its logical tensor a live tensor holds."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from shardckpt.errors import UsageError
from shardckpt.format import limits
from shardckpt.format.boxes import Box, Shape, whole
from shardckpt.format.values import Path
from shardckpt.host.tensors import DTYPE_NAMES, Form, Held, Pace, Sharing, is_opaque, require_memory
from shardckpt.state import wrappers
from shardckpt.state.frameworks import dtensor, questions
from shardckpt.state.frameworks.neutral import Placement, Stretch
from shardckpt.state.frameworks.splits import Split
from shardckpt.text import shown

T = TypeVar("T", bound=torch.Tensor)
DECLARATION = "_shardckpt_placement"
_PER_RANK = "per-rank"
MARKS = frozenset((DECLARATION, *questions.MARKS))  # attributes that say that a tensor is a part of something


def sharded(tensor: T, *, shape: Sequence[int], offset: Sequence[int]) -> T:
    """Declares that this rank's `tensor` lies at `offset` in a tensor of `shape`. Returns `tensor`."""
    spans = zip(offset, tensor.shape, shape, strict=False)
    if not len(shape) == len(offset) == tensor.dim() or not all(0 <= at <= full - size for at, size, full in spans):
        raise UsageError(f"A tensor of shape {tuple(tensor.shape)} at {tuple(offset)} does not lie in {tuple(shape)}.")
    setattr(tensor, DECLARATION, (tuple(map(int, shape)), tuple(map(int, offset))))
    return tensor


def per_rank(tensor: T) -> T:
    """Declares that each rank has its own `tensor`, unrelated to the others'. Returns `tensor`."""
    setattr(tensor, DECLARATION, _PER_RANK)
    return tensor


def is_split(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (
        questions.is_facade(value) or isinstance(getattr(value, DECLARATION, None), tuple)
    )


def is_marked_per_rank(value: object) -> bool:
    return getattr(value, DECLARATION, None) == _PER_RANK


def is_own_part(tensor: torch.Tensor, like: Any = None) -> bool:
    """Whether it is a DTensor that is marked per_rank. That matters only where another rank may have the same part."""
    is_marked = is_marked_per_rank(tensor) or is_marked_per_rank(like)
    return is_marked and questions.is_facade(tensor) and dtensor.may_have_copies(tensor)


def is_declared(tensor: torch.Tensor) -> bool:
    """Whether it is split over ranks, or each rank's own."""
    return questions.layout_of(tensor) is not None or hasattr(tensor, DECLARATION)


def hides_its_memory(tensor: torch.Tensor) -> bool:
    """Whether it is a wrapper other than a DTensor, whose local part can be reached."""
    return not questions.is_facade(tensor) and is_opaque(tensor)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether `hold` can describe this tensor."""
    if type(tensor) is not torch.Tensor:
        if questions.is_facade(tensor):
            return is_dense(questions.behind_facade(tensor))
        if wrappers.is_vouched_for(tensor):
            return is_dense(wrappers.elements_of(tensor))
        if not isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "__tensor_flatten__"):
            return False
    return tensor.layout is torch.strided and tensor.dtype in DTYPE_NAMES and not tensor.is_nested


def hold(tensor: torch.Tensor, path: Path, sharing: Sharing = Sharing.REPLICATED, like: Any = None) -> Held:
    """Views, never copies. Optimizer state follows the declaration of the parameter that it is `like`."""
    pace = Pace.ANY_TIME
    if isinstance(tensor, torch.nn.Parameter):
        pace = Pace.OPTIMIZER_STEP if tensor.requires_grad else Pace.FROZEN
    if layout := questions.layout_of(tensor):
        placed = _in_whole(layout.placement(tensor, path), split_of(tensor))
        held = hold_placed(placed, path, Sharing.SHARDED, pace, pace is Pace.OPTIMIZER_STEP)
        held.wrapper = tensor if questions.is_facade(tensor) else None
    else:
        shape: Shape = tuple(tensor.shape)
        box, split = whole(shape), None
        declared = getattr(like if like is not None and like.shape == shape else tensor, DECLARATION, None)
        if declared == _PER_RANK or is_marked_per_rank(like):
            sharing = Sharing.PER_RANK
        elif type(declared) is Split:
            split, sharing = declared, Sharing.SHARDED
        elif declared:
            shape, box, sharing = declared[0], Box(declared[1], shape), Sharing.SHARDED
        plain = wrappers.unwrapped(tensor)
        data = plain.detach() if plain.requires_grad or pace is Pace.FROZEN else plain
        parts = [(box, data)] if 0 not in box.size else []
        placed = _in_whole(Placement(shape, parts, plain), split)
        held = hold_placed(placed, path, sharing, pace, pace is Pace.OPTIMIZER_STEP)
        held.wrapper = None if plain is tensor else tensor
    if len(held.shape) > limits.DIMENSIONS:
        limits.enforce(f"The number of dimensions of {shown(path)}", len(held.shape), limits.DIMENSIONS)
    return held


def split_of(tensor: torch.Tensor) -> Split | None:
    """What an engine's arrangement has declared for the time of a capture or a load's plan."""
    declared = getattr(tensor, DECLARATION, None)
    return declared if type(declared) is Split else None


def _in_whole(placement: Placement, split: Split | None) -> Placement:
    """From the coordinates of a slice to those of the tensor that it is a slice of."""
    if split is None:
        return placement
    parts = [
        (outer, data[inner.slices_in(box)]) for box, data in placement.parts for inner, outer in split.boxes_of(box)
    ]
    return Placement(split.shape, parts, placement.local)


def whole_shape(tensor: torch.Tensor, like: Any = None) -> Shape:
    """The shape that `hold` would give."""
    declared = getattr(like if like is not None and like.shape == tensor.shape else tensor, DECLARATION, None)
    return declared[0] if isinstance(declared, tuple) else questions.whole_shape(tensor)


def hold_placed(placement: Placement, path: Path, sharing: Sharing, pace: Pace, is_trainable: bool = False) -> Held:
    shape, parts, local = placement
    for _, part in parts:
        require_memory(part, path)
    boxes, data = zip(*parts, strict=True) if parts else ((), ())
    return Held(Form(DTYPE_NAMES[local.dtype], shape, boxes, sharing, pace, local.device, is_trainable), data)


def hold_stretch(flat: torch.Tensor, stretch: Stretch, sharded: bool) -> Held:
    """A parameter's share of a master, or of state that is laid out like it."""
    split = split_of(stretch.parameter)
    sharing = Sharing.SHARDED if sharded or split else Sharing.REPLICATED
    placed = _in_whole(stretch.placement_in(wrappers.elements_of(flat)), split)
    return hold_placed(placed, ("optimizer",), sharing, Pace.OPTIMIZER_STEP)


class MemoryIdentity(NamedTuple):
    """Equal for tied tensors."""

    address: int  # 0 where it says nothing, as for a split tensor on a rank that has none of it
    view: Hashable


def memory_identity(tensor: torch.Tensor) -> MemoryIdentity:
    key, tensor = id(tensor), wrappers.unwrapped(tensor)
    # A wrapper's address is only its offset, which unrelated wrappers can share.
    if questions.layout_of(tensor) or is_opaque(tensor) or not (address := tensor.data_ptr()) or not tensor.numel():
        return MemoryIdentity(0, key)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg(), tensor.device
    return MemoryIdentity(address, view)
