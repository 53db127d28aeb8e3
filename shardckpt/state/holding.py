"""Gives each distinct live tensor one Held, so that tied tensors are saved once."""

from collections.abc import Hashable
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import nn

from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.format.values import Path
from shardckpt.host.tensors import Form, Held, Pace, Sharing, is_opaque, tensors_inside
from shardckpt.state import placement
from shardckpt.state.frameworks import fsdp1
from shardckpt.state.placement import DECLARATION, MARKS
from shardckpt.state.wrappers import PLAIN_TYPES
from shardckpt.text import shown

_kind_of = attrgetter("__class__", "dtype", "shape", "device", "requires_grad")


class Ties(NamedTuple):
    """What the holders of one save share."""

    held: dict[Hashable, Held]
    examined: list[torch.Tensor]  # kept alive, so that no other tensor gets their ids
    simplified: list[str]  # wrappers that hold more than the values that are saved


class Holder:
    """Holds the tensors of one use, such as buffers or optimizer state.

    Training waits for this once a tensor. So only the first plain tensor of each kind is examined in full.
    """

    def __init__(self, ties: Ties, sharing: Sharing, pace: Pace | None = None) -> None:
        self._held, self._examined, self._simplified = ties
        self._sharing, self._pace = sharing, pace
        self._forms: dict[Hashable, Form] = {}

    def hold(self, tensor: torch.Tensor, path: Path, like: torch.Tensor | None = None) -> Held | None:
        """None where the tensor has to be stored by its parts."""
        is_plain = type(tensor) in PLAIN_TYPES and (not (marks := tensor.__dict__) or MARKS.isdisjoint(marks))
        if not is_plain or (like is not None and DECLARATION in like.__dict__):
            return self._examine(tensor, path, like)
        try:
            kind, address = _kind_of(tensor), tensor.data_ptr()
        except RuntimeError:  # a nested tensor has no shape, and a sparse one no address
            return self._examine(tensor, path, like)
        form = self._forms.get(kind)
        has_memory = address > tensor.storage_offset() * kind[1].itemsize  # a freed storage begins at 0
        if form is None or not has_memory or address in self._held:
            count, held = len(self._held), self._examine(tensor, path, like)
            if held and held.data and len(self._held) > count:
                self._forms[kind] = held.form
            return held
        may_be_rebound = kind[-1] or kind[0] is nn.Parameter  # as by half(), which sets a parameter's data
        held = self._held[address] = Held(form, (tensor.detach() if may_be_rebound else tensor,))
        return held

    def _examine(self, tensor: torch.Tensor, path: Path, like: torch.Tensor | None) -> Held | None:
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise UsageError(f"Cannot save {shown(path)}: it has no data yet (it is on the meta device, or lazy).")
        if not placement.is_dense(tensor) or placement.is_own_part(tensor, like):
            return None
        if fsdp1.is_flattened(tensor):
            raise UnsupportedError(f"{shown(path)} is a shard of an FSDP model. Put the whole model in the target.")
        identity = placement.memory_identity(tensor)
        key: Hashable = identity
        # The first tensor at an address is kept under that alone, which is quicker to look for.
        if identity.address:
            first = self._held.get(identity.address)
            if first is None or placement.memory_identity(first.data[0]) == identity:
                key = identity.address
        if key not in self._held:
            self._held[key] = placement.hold(tensor, path, self._sharing, like)
            self._examined.append(tensor)
            if _holds_more_than_its_values(tensor):
                self._simplified.append(shown(path))
        held = self._held[key]
        if self._pace is not None:
            held.form = held.form._replace(pace=self._pace)
        return held


def _holds_more_than_its_values(tensor: torch.Tensor) -> bool:
    if hasattr(tensor, "__tensor_flatten__") or not is_opaque(tensor):
        return False
    return [(inner.dtype, inner.shape) for inner in tensors_inside(tensor)] != [(tensor.dtype, tensor.shape)]
