"""Plans the reads that fill live tensors in place."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import torch

from shardckpt.checkpoint.view import View, Withheld
from shardckpt.format.boxes import Shape, intersect, whole
from shardckpt.format.trees import ABSENT, lookup
from shardckpt.format.values import Path, Tagged, Tree
from shardckpt.host.tensors import Held, is_opaque, require_memory, slabs, torch_dtype
from shardckpt.loading.match.reviving import Reviver
from shardckpt.loading.match.walk import revived
from shardckpt.loading.plan.findings import Findings
from shardckpt.loading.plan.meta_device import Replacements
from shardckpt.loading.plan.names import DottedPaths
from shardckpt.loading.plan.reads import Reads, Saved
from shardckpt.shards.lazy import read_box
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state.saved_trees import masters_by_weight
from shardckpt.state.target import Target
from shardckpt.state.tensors import marks, subclasses
from shardckpt.state.tensors.kinds import Step
from shardckpt.state.tensors.subclasses import PLAIN_TYPES
from shardckpt.state.values.leaves import flattened, is_same_part, is_saved_subclass, type_name
from shardckpt.text import dotted, shown

_COMPARE_BYTES = 32 << 20


class LiveTensors:
    """It remembers which saved tensor each live one gets, so that ties, masters and optimizer state can follow."""

    def __init__(self, target: Target, view: View, findings: Findings, reads: Reads, steps: list[Step]) -> None:
        self._target, self._kinds, self._view = target, target.tensors, view
        self._findings, self._reads, self._steps = findings, reads, steps
        self.overwritten: set[Path] = set()  # what the reads change
        self.adapted: set[int] = set()  # ids of tensors whose module decides which saved names they get
        self._sources: dict[Hashable, StoredTensor] = {}
        self.replacements = Replacements(target, steps, findings, reads)
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._resizable: set[int] = set()

    def allow_resizing(self, names: frozenset[str]) -> set[str]:
        """Returns those of the names that match no tensor."""
        paths, unused = DottedPaths(names), set(names)
        for path, tensor in self._target.named_tensors if names else ():
            if matching := paths.holding(dotted(path)):
                self._resizable.add(id(tensor))
                unused.difference_update(matching)
        return unused

    def may_resize(self, tensor: torch.Tensor | None) -> bool:
        return id(tensor) in self._resizable

    def resize_like(self, tensor: torch.Tensor, live: torch.Tensor) -> None:
        """For a tensor that begins with the values of the live one."""
        if self.may_resize(live) and not live.is_meta:
            self._resizable.add(id(tensor))

    def has_same_ranks(self, path: Path) -> bool:
        """For state that belongs to one rank, even where all had the same. Notes a problem otherwise."""
        if self._view.rank is None:
            self._findings.refuse(self._view.withhold(path), path)
        return self._view.rank is not None

    def fits(self, saved: Tree, shape: Shape, path: Path, may_resize: bool = False) -> bool:
        if type(saved) is Withheld:
            self._findings.refuse(saved, path)
        elif not isinstance(saved, Saved):
            found = saved.kind if isinstance(saved, Tagged) else type(saved).__name__
            self._findings.problems.append(
                f"{shown(path)}: a dense tensor in the target, and {found} in the checkpoint"
            )
        elif saved.shape != shape and not (may_resize and len(saved.shape) == len(shape)):
            self._findings.problems.append(
                f"{shown(path)}: shape {saved.shape} in the checkpoint, and {shape} in the target"
            )
        else:
            return True
        return False

    def read_into(self, held: Held, saved: Tree, path: Path, may_resize: bool = False, clear: bool = False) -> None:
        if self.fits(saved, held.shape, path, may_resize):
            self._reads.into(held, saved, clear)

    def fill(self, tensor: torch.Tensor, saved: Tree, path: Path) -> None:
        """Plans to overwrite a live tensor in place."""
        self._findings.matched = True
        self.overwritten.add(path)
        if type(saved) is Withheld:
            return self._findings.refuse(saved, path)
        if type(tensor) not in PLAIN_TYPES:
            self._steps += self._kinds.after_filling(tensor)
        if isinstance(saved, Saved) and self._takes_values_by_copy(tensor):
            return self.fill(self._stand_in(tensor, path), saved, path)
        if not self._kinds.is_dense(tensor) or is_saved_by_parts(tensor, saved):
            return self._fill_subclass(tensor, saved, path)
        may_resize, was_meta = self.may_resize(tensor), tensor.is_meta
        tensor = self.real(tensor)
        held = self._kinds.hold(tensor, path)
        if not self.fits(saved, held.shape, path, may_resize):
            return
        if marks.is_marked_per_rank(tensor) and not held.form.is_split and not self.has_same_ranks(path):
            return
        if was_meta:
            self._findings.problems += unset_growth(saved, held.shape, path)
        if saved.dtype != held.dtype:
            saved = self._to_cast_from(saved, held.dtype, path)
        if any(map(overlaps_itself, held.data)):
            self._findings.problems.append(
                f"{shown(path)}: the target is an expanded view, which cannot be written; clone it"
            )
        identity = self._kinds.memory_identity(tensor)
        if identity not in self._sources:
            self._sources[identity] = saved
            self.read_into(held, saved, path, may_resize)
        else:
            self._check_tie(self._sources[identity], saved, held, path)

    def _to_cast_from(self, saved: StoredTensor, dtype: str, path: Path) -> StoredTensor:
        """Its master where it has one, which has more bits. No cast may drop an imaginary part."""
        source = self.master_of(saved)
        if torch_dtype(source.dtype).is_complex and not torch_dtype(dtype).is_complex:
            self._findings.problems.append(
                f"{shown(path)}: {source.dtype} in the checkpoint, and {dtype} in the target"
            )
        return source

    def _check_tie(self, planned: StoredTensor, saved: StoredTensor, held: Held, path: Path) -> None:
        """For memory that already gets `planned`, under another name."""
        if planned is not saved and not _equal(planned, saved, held):
            self._findings.problems.append(
                f"{shown(path)}: tied to another tensor in the target, but saved with other values"
            )

    def _takes_values_by_copy(self, tensor: torch.Tensor) -> bool:
        if type(tensor) in PLAIN_TYPES or self._kinds.of(tensor) or subclasses.is_marked_as_plain(tensor):
            return False
        if self._kinds.is_dense(tensor):
            return is_opaque(self.real(tensor))
        return subclasses.wraps_plain_elements(tensor) and not subclasses.elements_of(self.real(tensor)).is_meta

    def _stand_in(self, wrapper: torch.Tensor, path: Path) -> torch.Tensor:
        """A plain tensor whose values a step gives to the wrapper, as load_state_dict would."""
        if id(wrapper) not in self._stand_ins:
            require_memory(self.real(wrapper), path)
            if self.may_resize(wrapper) and not wrapper.is_meta:
                plain = subclasses.plain_copy(wrapper)
                self.resize_like(plain, wrapper)
            else:
                plain = torch.empty(wrapper.shape, dtype=wrapper.dtype, device="cpu")
            self._stand_ins[id(wrapper)] = plain
            self._reads.note_new(plain)
            marks.copy_marks(plain, wrapper)
            self._steps.append(lambda: wrapper.copy_(plain))
        return self._stand_ins[id(wrapper)]

    def source_of(self, tensor: torch.Tensor) -> StoredTensor | None:
        """The saved tensor that this live one is planned to get."""
        return self._sources.get(self._kinds.memory_identity(tensor))

    def note_source(self, tensor: torch.Tensor, saved: StoredTensor) -> None:
        self._sources[self._kinds.memory_identity(tensor)] = saved

    def claim(self, tensor: torch.Tensor, saved: StoredTensor) -> bool:
        """Notes the source of a live tensor. False where it has one already."""
        identity = self._kinds.memory_identity(tensor)
        if is_free := identity not in self._sources:
            self._sources[identity] = saved
        return is_free

    def is_same_subclass(self, tensor: Any, saved: Tree) -> bool:
        """Whether `saved` is a tensor of the live one's class, with its settings."""
        fields = saved.value if is_saved_by_parts(tensor, saved) else ABSENT
        if lookup(fields, ("type",)) != type_name(tensor):
            return False
        if kind := self._kinds.wrapper(tensor):
            return is_same_part(tensor, kind, saved)
        context = flattened(tensor, self._kinds)[1]
        left_alone: list[str] = []
        reviver = Reviver(self._target.frameworks, left_alone.append, left_alone.append)
        found = revived(lookup(fields, ("context",)), context, (), reviver)
        return found == context and not left_alone

    def fits_by_parts(self, tensor: torch.Tensor, saved: Tree, path: Path) -> bool:
        if not self.is_same_subclass(tensor, saved):
            may_be_its_device = tensor.is_meta and is_saved_by_parts(tensor, saved)
            hint = ". If they name its device, build it off the meta device" if may_be_its_device else ""
            self._findings.problems.append(
                f"{shown(path)}: the checkpoint holds no {type_name(tensor)} with these settings{hint}"
            )
        elif type(self.real(tensor)) is not type(tensor):
            self._findings.problems.append(
                f"{shown(path)}: on the meta device, a {type_name(tensor)} needs __tensor_unflatten__"
            )
        else:
            return True
        return False

    def _fill_subclass(self, tensor: Any, saved: Tree, path: Path) -> None:
        if not self.fits_by_parts(tensor, saved, path):
            return
        for name, inner in flattened(self.real(tensor), self._kinds)[0].items():
            if subclasses.wraps_plain_elements(tensor):
                self.resize_like(inner, tensor)
            self.fill(inner, lookup(saved.value, ("tensors", name)), (*path, name))

    def real(self, tensor: Any) -> torch.Tensor:
        """The tensor, or for one on the meta device the memory that a step will swap into it."""
        return self.replacements.of(tensor) if tensor.is_meta else tensor

    def master_of(self, weight: StoredTensor) -> StoredTensor:
        """ZeRO's fp32 copy of a saved weight where there is one, or else the weight."""
        return self._masters.get(id(weight), weight)

    @cached_property
    def _masters(self) -> dict[int, StoredTensor]:
        return masters_by_weight(self._view.tree, self._view.roles)


def unset_growth(saved: Tree, shape: Shape, path: Path) -> list[str]:
    """What is to be said of a tensor on the meta device that is larger than the saved one."""
    grows = isinstance(saved, Saved) and any(new > old for new, old in zip(shape, saved.shape, strict=False))
    return [f"{shown(path)}: it is on the meta device, so its new part has no initial values"] if grows else []


def is_saved_by_parts(tensor: torch.Tensor, saved: Tree) -> bool:
    """Whether both are subclasses. Even one that is now saved as a dense tensor can be so in a checkpoint."""
    return is_saved_subclass(saved) and hasattr(tensor, "__tensor_flatten__")


def overlaps_itself(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def _equal(a: StoredTensor, b: StoredTensor, held: Held) -> bool:
    """In the boxes that this rank holds."""
    if a.shape != b.shape:
        return False
    for box, part in held.parts:
        for inner, _ in slabs(part, _COMPARE_BYTES):
            slab = inner._replace(offset=tuple(map(sum, zip(box.offset, inner.offset, strict=True))))
            overlap = intersect(slab, whole(a.shape))
            sides = (read_box(side, overlap, held.dtype).view(-1).view(torch.uint8) for side in (a, b))
            if overlap and not torch.equal(*sides):
                return False
    return True
