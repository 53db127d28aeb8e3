"""The plan of one load. Making it changes nothing; its reads fill tensors, and its steps then do the rest."""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any

import torch

from shardckpt.format.boxes import whole
from shardckpt.format.values import ABSENT, PER_RANK, Path, Tagged, leaves, lookup, map_leaves, replaced
from shardckpt.state import fingerprint, placement
from shardckpt.state.frameworks import questions
from shardckpt.state.leaves import type_name, untagged
from shardckpt.state.placement import memory_identity
from shardckpt.state.saved_trees import masters_by_weight
from shardckpt.state.target import Target
from shardckpt.stream.lazy import read_box
from shardckpt.stream.stored import OpenCheckpoint, StoredTensor
from shardckpt.stream.tensors import Held, Request, Sharing, allocate, slabs
from shardckpt.text import dotted, shown

_COMPARE_BYTES = 32 << 20


class LoadPlan:
    def __init__(
        self, target: Target, checkpoint: OpenCheckpoint, rank: int, ranks: int, skip: Collection[str]
    ) -> None:
        self.target = target
        self.checkpoint = checkpoint
        self.requests: list[Request] = []
        self.steps: list[Callable[[], object]] = []
        self.problems: list[str] = []  # errors even without strict
        self.unfit: list[str] = []  # errors with strict; otherwise skipped
        self.unexpected: dict[str, list[str]] = {}  # by entry: saved names that this rank has no place for
        self.skipped: list[str] = []
        self.base_sums: dict[str, tuple[int, fingerprint.PartSums]] = {}
        self.overwritten: set[Path] = set()  # what the reads change
        self.matched = False
        self.unmatched: str | None = None  # set where this rank loads nothing at all
        self.group_order: dict[int, tuple[list[int], int]] = {}  # by id of param_groups: each group's saved position
        self._rank, self._ranks = rank, ranks
        self._skip = tuple(f"{key}." for key in skip)
        self._staged: dict[int, torch.Tensor] = {}
        self._sources: dict[Any, StoredTensor] = {}
        self._replacements: dict[int, torch.Tensor] = {}

    def skips(self, path: Path) -> bool:
        if self._skip and f"{dotted(path)}.".startswith(self._skip):
            self.skipped.append(f"{shown(path)}: skipped as asked")
            return True
        return False

    def missing(self, path: Path) -> None:
        self.unfit.append(f"{shown(path)}: not in the checkpoint")

    def note_unexpected(self, path: Path, names: Iterable[Any]) -> None:
        self.unexpected[shown(path)] = [shown((*path, name)) for name in names if not self.skips((*path, name))]

    def has_same_ranks(self, path: Path) -> bool:
        """For state that belongs to one rank. Notes a problem otherwise."""
        if self.checkpoint.ranks != self._ranks:
            self.problems.append(
                f"{shown(path)}: it belongs to one rank, and the world size was {self.checkpoint.ranks} and is now "
                f"{self._ranks}. To go on without it, pass skip=[{dotted(path)!r}]"
            )
        return self.checkpoint.ranks == self._ranks

    def skips_inside(self, path: Path) -> bool:
        return any(key.startswith(f"{dotted(path)}.") for key in self._skip)

    def own(self, saved: Any, path: Path) -> Any:
        """Puts this rank's values in the place of PER_RANK marks. ABSENT, with a problem noted, if that cannot be."""
        marks = [at for at, leaf in leaves(saved) if type(leaf) is Tagged and leaf == PER_RANK]
        if not marks:
            return saved
        if not self.has_same_ranks(path):
            return ABSENT
        values = self.checkpoint.own_values(self._rank)
        return replaced(saved, {at: values.get((*path, *at), ABSENT) for at in marks})

    def stage(self, saved: Any, path: Path) -> Callable[[], Any]:
        """Reads a subtree into new tensors. The result gives the value once the reads are done."""
        tree = map_leaves(saved, lambda leaf, _: self._new_tensor(leaf) if isinstance(leaf, StoredTensor) else leaf)
        return lambda: untagged(tree, path)

    def _new_tensor(self, stored: StoredTensor) -> torch.Tensor:
        key = id(stored)
        if key not in self._staged:
            device = "cuda" if stored.device == "cuda" and torch.cuda.is_available() else "cpu"
            self._staged[key] = out = allocate(stored.dtype, stored.shape, device)
            self.requests.append(Request(stored, whole(stored.shape), out))
        return self._staged[key]

    def fits(self, saved: Any, shape: tuple[int, ...], path: Path) -> bool:
        if not isinstance(saved, StoredTensor):
            found = saved.kind if isinstance(saved, Tagged) else type(saved).__name__
            self.problems.append(f"{shown(path)}: a dense tensor in the target, and {found} in the checkpoint")
        elif saved.shape != shape:
            self.problems.append(f"{shown(path)}: shape {saved.shape} in the checkpoint, and {shape} in the target")
        else:
            return True
        return False

    def read_into(self, held: Held, saved: Any, path: Path) -> None:
        if self.fits(saved, held.shape, path):
            self.requests += [Request(saved, box, part) for box, part in held.parts]

    def fill(self, tensor: torch.Tensor, saved: Any, path: Path) -> None:
        """Plans to overwrite a live tensor in place."""
        self.matched = True
        self.overwritten.add(path)
        if not placement.is_dense(tensor):
            return self._fill_subclass(tensor, saved, path)
        tensor = self.real(tensor)
        held = placement.hold(tensor, path)
        if not self.fits(saved, held.shape, path) or (
            held.form.sharing is Sharing.PER_RANK and not self.has_same_ranks(path)
        ):
            return
        if saved.dtype != held.dtype:
            saved = self.master_of(saved)
            if saved.dtype.startswith("complex") and not tensor.is_complex():
                self.problems.append(f"{shown(path)}: {saved.dtype} in the checkpoint, and {held.dtype} in the target")
        if any(not part.is_contiguous() and _overlaps_itself(part) for _, part in held.parts):
            self.problems.append(f"{shown(path)}: the target is an expanded view, which cannot be written; clone it")
        identity = memory_identity(tensor)
        if identity not in self._sources:
            self._sources[identity] = saved
            self.read_into(held, saved, path)
        elif self._sources[identity] is not saved and not _equal(self._sources[identity], saved, held):
            self.problems.append(f"{shown(path)}: tied to another tensor in the target, but saved with other values")

    def source_of(self, tensor: torch.Tensor) -> StoredTensor | None:
        """The saved tensor that this live one is planned to get."""
        return self._sources.get(memory_identity(tensor))

    def note_source(self, tensor: torch.Tensor, saved: StoredTensor) -> None:
        self._sources[memory_identity(tensor)] = saved

    def _fill_subclass(self, tensor: Any, saved: Any, path: Path) -> None:
        fields = saved.value if isinstance(saved, Tagged) and saved.kind == "subclass" else ABSENT
        names, context = tensor.__tensor_flatten__()
        if lookup(fields, ("type",)) != type_name(tensor) or untagged(lookup(fields, ("context",))) != context:
            self.problems.append(f"{shown(path)}: the checkpoint holds no {type_name(tensor)} with these settings")
            return
        for name in names:
            self.fill(getattr(tensor, name), lookup(fields, ("tensors", name)), (*path, name))

    def real(self, tensor: Any) -> torch.Tensor:
        """The tensor, or for one on the meta device the memory that a step will swap into it."""
        if not tensor.is_meta:
            return tensor
        if id(tensor) not in self._replacements:
            new = torch.empty_like(tensor, device=questions.device_for(tensor))
            if isinstance(tensor, torch.nn.Parameter):
                new = torch.nn.Parameter(new, tensor.requires_grad)
            vars(new).update(vars(tensor))
            self._replacements[id(tensor)] = new
            # Swapping keeps the object, which ties and optimizers refer to.
            self.steps.append(lambda: torch.utils.swap_tensors(tensor, new))
        return self._replacements[id(tensor)]

    def master_of(self, weight: StoredTensor) -> StoredTensor:
        """ZeRO's fp32 copy of a saved weight where there is one, or else the weight."""
        return self._masters.get(id(weight), weight)

    @cached_property
    def _masters(self) -> dict[int, StoredTensor]:
        return masters_by_weight(self.checkpoint.tree, self.checkpoint.roles)


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def _equal(a: StoredTensor, b: StoredTensor, held: Held) -> bool:
    for box, part in held.parts:
        for inner, _ in slabs(part, _COMPARE_BYTES):
            slab = inner._replace(offset=tuple(map(sum, zip(box.offset, inner.offset, strict=True))))
            if not torch.equal(*(read_box(side, slab, held.dtype).view(-1).view(torch.uint8) for side in (a, b))):
                return False
    return True
