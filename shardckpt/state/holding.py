"""Gives each distinct live tensor one Held, so that tied tensors are saved once."""

from collections.abc import Hashable
from functools import lru_cache
from itertools import compress, count
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import nn

from shardckpt.errors import ShardckptError, UnsupportedError, UsageError
from shardckpt.format.copies import MARKED, VALUES, WEIGHTS
from shardckpt.format.values import Path
from shardckpt.host.tensors import UNRELATED, Form, Held, Holders, Pace, is_opaque, tensors_inside
from shardckpt.state.framework import Frameworks
from shardckpt.state.tensors.marks import DECLARATION, is_marked_per_rank, is_marked_sharded
from shardckpt.state.tensors.subclasses import PLAIN_TYPES
from shardckpt.text import shown

_kind_of = attrgetter("__class__", "dtype", "shape", "device", "requires_grad")
_ABOVE_ANY_OFFSET = 1 << 40  # in bytes, within one storage


class Ties:
    """What the holders of one save share."""

    def __init__(self, frameworks: Frameworks) -> None:
        self.frameworks = frameworks
        self.held: dict[Hashable, Held] = {}
        self.examined: list[torch.Tensor] = []  # kept alive, so that no other tensor gets their ids


class Holder:
    """Holds the tensors of one use, such as buffers or optimizer state.

    Training waits for this once a tensor. So only the first plain tensor of each kind is examined in full.
    """

    def __init__(self, ties: Ties, holders: Holders, pace: Pace | None = None) -> None:
        self._ties, self._held = ties, ties.held
        self._kinds, self._marks = ties.frameworks.tensors, ties.frameworks.tensors.marks
        self._holders, self._pace = holders, pace
        self._forms: dict[Hashable, Form] = {}

    def hold(self, tensor: torch.Tensor, path: Path, like: torch.Tensor | None = None) -> Held | None:
        """None where the tensor has to be stored by its parts."""
        is_plain = type(tensor) in PLAIN_TYPES and (not (marks := tensor.__dict__) or self._marks.isdisjoint(marks))
        if not is_plain or (like is not None and DECLARATION in like.__dict__):
            return self._examine(tensor, path, like)
        try:
            kind, address = _kind_of(tensor), tensor.data_ptr()
        except RuntimeError:  # a nested tensor has no shape, and a sparse one no address
            return self._examine(tensor, path, like)
        form = self._forms.get(kind)
        if form is None or not _has_memory(tensor, address) or address in self._held:
            known = len(self._held)
            held = self._examine(tensor, path, like)
            if held and held.data and len(self._held) > known:
                self._forms[kind] = held.form = _interned(held.form)
            return held
        held = self._held[address] = Held(form, (tensor.detach() if _may_be_rebound(tensor) else tensor,))
        return held

    def hold_all(self, tensors: list[torch.Tensor]) -> list[Any] | None:
        """`hold` of each, with the loops in C, for unmarked tensors of torch's own classes.

        None where they have to be held one by one, which also names any fault.
        """
        try:
            return self._hold_all(tensors)
        except (RuntimeError, ShardckptError):
            return None

    def _hold_all(self, tensors: list[torch.Tensor]) -> list[Any] | None:
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if min(addresses) < _ABOVE_ANY_OFFSET and not all(map(_has_memory, tensors, addresses)):
            return None
        first_of_kind: dict[Hashable, int] = {}
        firsts = list(map(first_of_kind.setdefault, map(_kind_of, tensors), count()))
        forms = {}
        for kind, at in first_of_kind.items():
            if kind not in self._forms and not self._learn(tensors[at]):
                return None
            forms[at] = self._forms[kind]
        may_be_rebound = any(_may_be_rebound(tensors[at]) for at in forms)
        data = map(torch.Tensor.detach, tensors) if may_be_rebound else tensors
        new = list(map(Held, map(forms.__getitem__, firsts), zip(data)))
        found: list[Any] = list(map(self._held.setdefault, addresses, new))
        for at in compress(count(), map(is_not, found, new)):  # tied, or another view of the same memory
            found[at] = self.hold(tensors[at], ())
        return found

    def _learn(self, tensor: torch.Tensor) -> bool:
        self.hold(tensor, ())
        return _kind_of(tensor) in self._forms

    def _examine(self, tensor: torch.Tensor, path: Path, like: torch.Tensor | None) -> Held | None:
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise UsageError(f"Cannot save {shown(path)}: it has no data yet (it is on the meta device, or lazy).")
        if not self._kinds.is_dense(tensor):
            return None
        for framework in self._ties.frameworks:
            framework.check_tensor(tensor, path)
        key = self._key_of(tensor)
        if key not in self._held:
            self._held[key] = self._kinds.hold(tensor, path, self._holders_of(tensor, like), like)
            self._ties.examined.append(tensor)
            if _holds_more_than_its_values(tensor):
                raise UnsupportedError(
                    f"Cannot save {shown(path)}: its {type(tensor).__name__} holds more than its values, such as a "
                    "mask or a scale, which would be lost. Give that class a __tensor_flatten__."
                )
        held = self._held[key]
        if self._pace is not None and held.form.pace is not self._pace:
            held.form = held.form._replace(pace=self._pace)
        return held

    def _key_of(self, tensor: torch.Tensor) -> Hashable:
        """The first tensor at an address is kept under that alone, which is quicker to look for."""
        identity = self._kinds.memory_identity(tensor)
        if identity.address:
            first = self._held.get(identity.address)
            if first is None or self._kinds.memory_identity(first.data[0]) == identity:
                return identity.address
        return identity

    def _holders_of(self, tensor: torch.Tensor, like: torch.Tensor | None) -> Holders:
        kind, holders = self._kinds.of(tensor), self._holders
        if is_marked_per_rank(tensor if like is None else like) and self._may_have_copies(tensor):
            return UNRELATED
        if is_marked_per_rank(tensor) and self._may_have_copies(tensor):
            return Holders(MARKED)  # optimizer state, which suits any world size while it is equal
        if holders.kind == VALUES and (kind or is_marked_sharded(tensor)):
            return holders._replace(kind=WEIGHTS)
        return holders

    def _may_have_copies(self, tensor: torch.Tensor) -> bool:
        """A mark says nothing new of a part that no other rank can have."""
        wrapper = self._kinds.wrapper(tensor)
        return wrapper.may_have_copies(tensor) if wrapper else self._kinds.of(tensor) is None


@lru_cache(maxsize=4096)
def _interned(form: Form) -> Form:
    """The same object from save to save, so that a plan sees at a glance that it still fits."""
    return form


def _has_memory(tensor: torch.Tensor, address: int) -> bool:
    """A freed storage begins at 0."""
    return address >= _ABOVE_ANY_OFFSET or address > tensor.storage_offset() * tensor.itemsize


def _may_be_rebound(tensor: torch.Tensor) -> bool:
    """As by half(), which sets a parameter's data."""
    return tensor.requires_grad or type(tensor) is nn.Parameter


def _holds_more_than_its_values(tensor: torch.Tensor) -> bool:
    if hasattr(tensor, "__tensor_flatten__") or not is_opaque(tensor):
        return False
    return [(inner.dtype, inner.shape) for inner in tensors_inside(tensor)] != [(tensor.dtype, tensor.shape)]
