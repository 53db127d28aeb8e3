"""The plan of one load. Making it changes nothing; its reads fill tensors, and its steps then do the rest."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import torch

from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.format.boxes import Shape, intersect, whole
from shardckpt.format.manifest import Role
from shardckpt.format.values import ABSENT, PER_RANK, Path, Tagged, Tree, leaves, lookup, map_leaves, replaced
from shardckpt.host.tensors import Held, Request, Sharing, allocate, is_opaque, require_memory, slabs
from shardckpt.loading.findings import Findings
from shardckpt.loading.meta_device import Replacements
from shardckpt.loading.options import ReadOptions
from shardckpt.loading.own_copies import OwnCopies
from shardckpt.loading.renaming import Renaming, is_within
from shardckpt.loading.selection import with_one_replica
from shardckpt.shards.joint import Joint
from shardckpt.shards.lazy import read_box
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state import placement, wrappers
from shardckpt.state.axis_orders import Order
from shardckpt.state.frameworks import questions
from shardckpt.state.leaves import flattened, holds_a_subclass, is_same_part, is_saved_subclass, type_name, untagged
from shardckpt.state.placement import memory_identity
from shardckpt.state.reviving import Reviver
from shardckpt.state.saved_trees import masters_by_weight
from shardckpt.state.target import Target
from shardckpt.state.wrappers import PLAIN_TYPES
from shardckpt.text import dotted, shown

Value = Callable[[], Any]  # to be called once the reads are done
Saved = StoredTensor | Joint  # a tensor of the checkpoint, or one that is made from several
_COMPARE_BYTES = 32 << 20


@dataclass(frozen=True)
class Planned:
    """Stands in a saved tree for a value whose reads are planned."""

    value: Value


class LoadPlan(Findings):
    def __init__(self, target: Target, checkpoint: OpenCheckpoint, rank: int, ranks: int, options: ReadOptions) -> None:
        super().__init__(options.skip)
        self.target, self.checkpoint, self.options = target, checkpoint, options
        self.to_clear: list[torch.Tensor] = []  # zeroed before the reads
        self.requests: list[Request] = []
        self.steps: list[Callable[[], object]] = []
        self.saved_rank = rank if checkpoint.ranks == ranks else None  # the writer whose own values are this rank's
        self.tree, self.warnings = with_one_replica(checkpoint, self.saved_rank)
        self.own_copies = OwnCopies(checkpoint, self.saved_rank)
        self.overwritten: set[Path] = set()  # what the reads change
        self.group_order: dict[int, tuple[list[int], int]] = {}  # see optimizers.group_key
        self.adapted: set[int] = set()  # ids of tensors whose module decides which saved names they get
        self.axis_orders: dict[int, Order] = {}  # by the id of a saved tensor
        self.left_in_parts: list[Path] = []  # subclasses that nothing rebuilds
        self.renaming = Renaming({})
        self.reviver = Reviver(self.skipped.append)
        self._ranks = ranks
        self._own_values: dict[int, dict[Path, Tree]] = {}
        self._staged: dict[int, torch.Tensor] = {}
        self._sources: dict[Hashable, StoredTensor] = {}
        self._replacements = Replacements(target, self.steps, self.warnings)
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._resizable = self._find_resizable()

    def discard(self) -> None:
        """Frees its tensors now. Its steps refer back to it, and training stacks turn the garbage collector off."""
        self.checkpoint.forget_contents()
        vars(self).clear()

    def _find_resizable(self) -> set[int]:
        found = set()
        for key in sorted(self.options.resize):
            matching = {id(tensor) for path, tensor in self.target.named_tensors if is_within(dotted(path), key)}
            # Another pipeline stage may have it.
            if not matching and self._ranks == 1:
                self.problems.append(f"{shown([key])}: named in resize=, and no tensor of the target")
            found |= matching
        return found

    def may_resize(self, tensor: torch.Tensor | None) -> bool:
        return id(tensor) in self._resizable

    def resize_like(self, tensor: torch.Tensor, live: torch.Tensor) -> None:
        """For a tensor that begins with the values of the live one."""
        if self.may_resize(live) and not live.is_meta:
            self._resizable.add(id(tensor))

    def role_at(self, path: Path) -> Role | None:
        return self.checkpoint.roles.get(self.renaming.origin(path))

    def has_same_ranks(self, path: Path) -> bool:
        """For state that belongs to one rank. Notes a problem otherwise."""
        if self.saved_rank is None:
            self.problems.append(
                f"{shown(path)}: it belongs to one rank, and the world size was {self.checkpoint.ranks} and is now "
                f"{self._ranks}. To go on without it, pass skip=[{dotted(path)!r}]"
            )
        return self.saved_rank is not None

    def own(self, saved: Tree, path: Path) -> Tree:
        """Puts this rank's values in the place of PER_RANK marks. ABSENT, with a problem noted, if that cannot be."""
        if not (marks := marks_in(saved)):
            return saved
        if not self.has_same_ranks(path):
            return ABSENT
        return replaced(saved, {at: self.own_value((*path, *at)) for at in marks})

    def own_value(self, path: Path) -> Tree:
        """`value_of_rank` for this rank. ABSENT at another world size."""
        return ABSENT if self.saved_rank is None else self.value_of_rank(self.saved_rank, path)

    def value_of_rank(self, rank: int, path: Path) -> Tree:
        """What a writer had in the place of a PER_RANK mark, or ABSENT."""
        if rank not in self._own_values:
            self._own_values[rank] = self.checkpoint.own_values(rank)
        return self._own_values[rank].get(self.renaming.origin(path), ABSENT)

    def stage(self, saved: Tree, path: Path, live: Any = ABSENT, libraries: Collection[str] = ()) -> Value:
        """Reads a subtree into new tensors. Its objects are rebuilt from those in `live`."""
        subclasses, planned = [], []

        def staged(leaf: Tree, _: Path) -> Tree:
            if type(leaf) is Tagged and is_saved_subclass(leaf):
                subclasses.append(leaf)
            elif type(leaf) is Planned:
                planned.append(leaf)
            return self.new_tensor(leaf) if isinstance(leaf, Saved) else leaf

        tree = map_leaves(saved, staged)
        if subclasses:  # which is rare, and a tree of plain values can be large
            self.left_in_parts += (at for at, leaf in leaves(saved, path) if holds_a_subclass(leaf))
        reviver = self.reviver.knowing(libraries)
        return lambda: reviver.revived(untagged(map_leaves(tree, _settled) if planned else tree, path), live, path)

    def new_tensor(self, stored: Saved, device: torch.device | None = None) -> torch.Tensor:
        """By default on the kind of device that it was saved from. Tensors that were tied are tied again."""
        key = id(stored)
        if key not in self._staged:
            was_on_gpu = isinstance(stored, StoredTensor) and stored.device == "cuda"
            saved_on = "cuda" if was_on_gpu and torch.cuda.is_available() else "cpu"
            order = self.axis_orders.get(key)
            self._staged[key] = out = allocate(stored.dtype, stored.shape, device or saved_on, order)
            self.requests.append(Request(stored, whole(stored.shape), out))
        return self._staged[key]

    def fits(self, saved: Tree, shape: Shape, path: Path, may_resize: bool = False) -> bool:
        if not isinstance(saved, Saved):
            found = saved.kind if isinstance(saved, Tagged) else type(saved).__name__
            self.problems.append(f"{shown(path)}: a dense tensor in the target, and {found} in the checkpoint")
        elif saved.shape != shape and not (may_resize and len(saved.shape) == len(shape)):
            self.problems.append(f"{shown(path)}: shape {saved.shape} in the checkpoint, and {shape} in the target")
        else:
            return True
        return False

    def read_into(self, held: Held, saved: Tree, path: Path, may_resize: bool = False, clear: bool = False) -> None:
        """With `may_resize`, it reads the overlap. The rest keeps its values or, with `clear`, becomes zero."""
        if not self.fits(saved, held.shape, path, may_resize):
            return
        if saved.shape == held.shape:
            own = self.own_copies.request_for(held, saved)
            self.requests += [own] if own else map(Request, repeat(saved), held.form.boxes, held.data)
            return
        for box, part in held.parts:
            if overlap := intersect(box, whole(saved.shape)):
                self.requests.append(Request(saved, overlap, part[overlap.slices_in(box)]))
            if clear and overlap != box:
                self.to_clear.append(part)

    def fill(self, tensor: torch.Tensor, saved: Tree, path: Path) -> None:
        """Plans to overwrite a live tensor in place."""
        self.matched = True
        self.overwritten.add(path)
        if type(tensor) not in PLAIN_TYPES:
            self.steps += questions.steps_after_filling(tensor)
        if isinstance(saved, Saved) and self._takes_values_by_copy(tensor):
            return self.fill(self._stand_in(tensor, path), saved, path)
        if not placement.is_dense(tensor) or is_saved_by_parts(tensor, saved):
            return self._fill_subclass(tensor, saved, path)
        may_resize, was_meta, tensor = self.may_resize(tensor), tensor.is_meta, self.real(tensor)
        held = placement.hold(tensor, path)
        if not self.fits(saved, held.shape, path, may_resize):
            return
        if held.form.sharing is Sharing.PER_RANK and not self.has_same_ranks(path):
            return
        if was_meta:
            self.problems += unset_growth(saved, held.shape, path)
        if saved.dtype != held.dtype:
            saved = self.master_of(saved)
            if saved.dtype.startswith("complex") and not tensor.is_complex():
                self.problems.append(f"{shown(path)}: {saved.dtype} in the checkpoint, and {held.dtype} in the target")
        if any(map(overlaps_itself, held.data)):
            self.problems.append(f"{shown(path)}: the target is an expanded view, which cannot be written; clone it")
        identity = memory_identity(tensor)
        if identity not in self._sources:
            self._sources[identity] = saved
            self.read_into(held, saved, path, may_resize)
        elif self._sources[identity] is not saved and not _equal(self._sources[identity], saved, held):
            self.problems.append(f"{shown(path)}: tied to another tensor in the target, but saved with other values")

    def _takes_values_by_copy(self, tensor: torch.Tensor) -> bool:
        if type(tensor) in PLAIN_TYPES or questions.layout_of(tensor) or wrappers.is_vouched_for(tensor):
            return False
        if placement.is_dense(tensor):
            return is_opaque(self.real(tensor))
        return wrappers.wraps_plain_elements(tensor) and not wrappers.elements_of(self.real(tensor)).is_meta

    def _stand_in(self, wrapper: torch.Tensor, path: Path) -> torch.Tensor:
        """A plain tensor whose values a step gives to the wrapper, as load_state_dict would."""
        if id(wrapper) not in self._stand_ins:
            require_memory(self.real(wrapper), path)
            if self.may_resize(wrapper) and not wrapper.is_meta:
                plain = wrappers.plain_copy(wrapper)
                self.resize_like(plain, wrapper)
            else:
                plain = torch.empty(wrapper.shape, dtype=wrapper.dtype, device="cpu")
            self._stand_ins[id(wrapper)] = plain
            if declared := getattr(wrapper, placement.DECLARATION, None):
                setattr(plain, placement.DECLARATION, declared)
            self.steps.append(lambda: wrapper.copy_(plain))
        return self._stand_ins[id(wrapper)]

    def source_of(self, tensor: torch.Tensor) -> StoredTensor | None:
        """The saved tensor that this live one is planned to get."""
        return self._sources.get(memory_identity(tensor))

    def note_source(self, tensor: torch.Tensor, saved: StoredTensor) -> None:
        self._sources[memory_identity(tensor)] = saved

    def claim(self, tensor: torch.Tensor, saved: StoredTensor) -> bool:
        """Notes the source of a live tensor. False where it has one already."""
        identity = memory_identity(tensor)
        if is_free := identity not in self._sources:
            self._sources[identity] = saved
        return is_free

    def is_same_subclass(self, tensor: Any, saved: Tree) -> bool:
        """Whether `saved` is a tensor of the live one's class, with its settings."""
        fields = saved.value if is_saved_by_parts(tensor, saved) else ABSENT
        if lookup(fields, ("type",)) != type_name(tensor):
            return False
        if questions.is_facade(tensor):
            return is_same_part(tensor, saved)
        context = flattened(tensor)[1]
        left_alone: list[str] = []
        found = Reviver(left_alone.append).revived(untagged(lookup(fields, ("context",))), context, ())
        return found == context and not left_alone

    def fits_by_parts(self, tensor: torch.Tensor, saved: Tree, path: Path) -> bool:
        if not self.is_same_subclass(tensor, saved):
            may_be_its_device = tensor.is_meta and is_saved_by_parts(tensor, saved)
            hint = ". If they name its device, build it off the meta device" if may_be_its_device else ""
            self.problems.append(
                f"{shown(path)}: the checkpoint holds no {type_name(tensor)} with these settings{hint}"
            )
        elif type(self.real(tensor)) is not type(tensor):
            self.problems.append(f"{shown(path)}: on the meta device, a {type_name(tensor)} needs __tensor_unflatten__")
        else:
            return True
        return False

    def _fill_subclass(self, tensor: Any, saved: Tree, path: Path) -> None:
        if not self.fits_by_parts(tensor, saved, path):
            return
        for name, inner in flattened(self.real(tensor))[0].items():
            if wrappers.wraps_plain_elements(tensor):
                self.resize_like(inner, tensor)
            self.fill(inner, lookup(saved.value, ("tensors", name)), (*path, name))

    def real(self, tensor: Any) -> torch.Tensor:
        """The tensor, or for one on the meta device the memory that a step will swap into it."""
        return self._replacements.of(tensor) if tensor.is_meta else tensor

    def master_of(self, weight: StoredTensor) -> StoredTensor:
        """ZeRO's fp32 copy of a saved weight where there is one, or else the weight."""
        return self._masters.get(id(weight), weight)

    @cached_property
    def _masters(self) -> dict[int, StoredTensor]:
        return masters_by_weight(self.tree, self.checkpoint.roles)


def _settled(leaf: Tree, _: Path) -> Any:
    return leaf.value() if type(leaf) is Planned else leaf


def marks_in(saved: Tree, path: Path = ()) -> list[Path]:
    """The places whose values each rank saved for itself."""
    return [at for at, leaf in leaves(saved, path) if type(leaf) is Tagged and leaf == PER_RANK]


def only_other_ranks_saved(path: Path) -> str:
    return f"{shown(path)}: not loaded, since each rank saved its own and this one had none"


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
