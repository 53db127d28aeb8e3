"""One rank's reads for DCP's plan. Planning them changes nothing."""

import io
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.planner import LoadItemType

from shardckpt.api.session import current_session
from shardckpt.checkpoint.view import View
from shardckpt.errors import MismatchError, UnsupportedError
from shardckpt.format.boxes import Box, intersect, whole
from shardckpt.format.trees import ABSENT, leaves, map_leaves
from shardckpt.format.values import Path, Tagged, Tree
from shardckpt.frameworks.dcp.entries import Entry, OpaqueBytes, OpaqueTensor
from shardckpt.host.casts import may_change_values
from shardckpt.host.tensors import Request, allocate, require_memory, tell_autograd
from shardckpt.host.workers import ProgressCallback
from shardckpt.integrations.dcp.batches import in_batches, without_overlap
from shardckpt.integrations.dcp.plain import is_dense
from shardckpt.loading.match.reviving import Reviver
from shardckpt.loading.match.walk import revived
from shardckpt.loading.plan.casts import CastGuard, cast_problem, refuse
from shardckpt.shards.lazy import read_box
from shardckpt.shards.reading.scatter import Scatter
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.text import shown


class Reads:
    def __init__(self, view: View, entries: dict[str, Entry], plan: LoadPlan, planner: LoadPlanner) -> None:
        self.checkpoint = view.checkpoint
        self._planner = planner
        withheld = {tuple(map(str, each.path)): each for each in view.withheld}  # DCP's keys are text
        self._requests: list[Request] = []  # straight into their places
        self._staged: list[tuple[ReadItem, StoredTensor, Box]] = []
        self._opaque: list[tuple[ReadItem, StoredTensor]] = []
        self._values: list[tuple[ReadItem, Any]] = []
        for item in plan.items:
            path, content = entries[item.storage_index.fqn]
            for end in range(len(path) + 1) if withheld else ():
                if found := withheld.get(tuple(map(str, path[:end]))):
                    raise found.refusal()
            if item.type is LoadItemType.BYTE_IO:
                self._values.append((item, self._plan_value(content, path)))
            elif 0 not in item.lengths:
                self._plan_tensor(item, content, path)
        self._note_reads(view)
        self._tree = view.tree
        self.main, *self._tied = without_overlap(self._requests) or [[]]

    def locate(self, own: list[Request]) -> None:
        """`own` are those of `main` that this rank reads by itself."""
        self._scatters = []
        for requests in (own, *self._tied):
            self._scatters.append(Scatter(self.checkpoint, requests))
            CastGuard(self._tree).watch(self._scatters[-1], requests)
        self.checkpoint.require({shard.name for scatter in self._scatters for shard in scatter.wanted})

    def _note_reads(self, view: View) -> None:
        boxes: dict[StoredTensor, dict[Box, None]] = {}
        for stored, box in (*(each[:2] for each in self._requests), *(each[1:] for each in self._staged)):
            boxes.setdefault(stored, {})[box] = None
        for stored, wanted in boxes.items():
            view.note_read(stored, wanted)

    def _plan_value(self, content: Any, path: Path) -> Any:
        if isinstance(content, OpaqueBytes):
            return OpaqueBytes(self._new_tensor(content.data))
        kinds = {leaf.kind for _, leaf in leaves(content) if type(leaf) is Tagged}
        if "subclass" in kinds:
            raise UnsupportedError(f"{shown(path)} is a tensor subclass that shardckpt.save wrote. Use shardckpt.load.")
        return map_leaves(content, lambda leaf, _: self._new_tensor(leaf) if isinstance(leaf, StoredTensor) else leaf)

    def _new_tensor(self, stored: StoredTensor) -> torch.Tensor:
        self._requests.append(Request(stored, whole(stored.shape), allocate(stored.dtype, stored.shape)))
        return self._requests[-1].out

    def _plan_tensor(self, item: ReadItem, content: Any, path: Path) -> None:
        if isinstance(content, OpaqueTensor):
            by_offset = {box.offset: data for box, data in content.boxes.items()}
            self._opaque.append((item, by_offset[tuple(item.storage_index.offset or ())]))
            return
        box = _box_of(item)
        if len(box.size) != len(content.shape) or intersect(box, whole(content.shape)) != box:
            raise MismatchError(f"The planner asks for {box} of {shown(path)}, whose saved shape is {content.shape}.")
        # A planner that does anything in commit_tensor may lend one buffer for all, so it gets its tensors in turn.
        is_in_place = type(self._planner).commit_tensor is DefaultLoadPlanner.commit_tensor
        if is_in_place and type(out := self._target(item)) is torch.Tensor and out.layout is torch.strided:
            require_memory(out, path)
            self._requests.append(Request(content, box, out))
        else:
            self._staged.append((item, content, box))

    def _target(self, item: ReadItem) -> torch.Tensor:
        out = self._planner.resolve_tensor(item).detach()
        if out.shape != item.lengths:
            name = shown([item.dest_index.fqn])
            raise MismatchError(f"The planner gave {tuple(out.shape)} of {name} for {tuple(item.lengths)}.")
        return out

    def fill_tensors(self, progress: ProgressCallback | None) -> None:
        """Raises DamagedError unless every byte matches its digest."""
        for number, scatter in enumerate(self._scatters):
            scatter.run(None if number else progress)  # the later ones fill only tied tensors
        tell_autograd(self._requests)
        for item, data in self._one_by_one():
            out = self._target(item)
            if type(data) is torch.Tensor and is_dense(data) and may_change_values(data.dtype, out.dtype):
                if problem := cast_problem(shown([item.dest_index.fqn]), data, out.dtype):
                    refuse(problem)
            out.copy_(data)
            self._planner.commit_tensor(item, out)

    def _one_by_one(self) -> Iterator[tuple[ReadItem, torch.Tensor]]:
        yield from in_batches(self._staged)
        for item, stored in self._opaque:
            tensor = torch.load(_file_of(read_box(stored)), map_location="cpu", weights_only=True)
            for axis, (start, length) in enumerate(zip(*_box_of(item), strict=True)):
                if length < tensor.size(axis):
                    tensor = tensor.narrow(axis, start, length)
            yield item, tensor

    def give_values(self) -> None:
        """Call it once all ranks have filled their tensors."""
        reviver = Reviver(current_session().frameworks, refuse, refuse)
        present = getattr(self._planner, "state_dict", {})
        for item, content in self._values:
            name = item.dest_index.fqn
            if isinstance(content, OpaqueBytes):
                file = _file_of(content.data)
            else:
                live = present.get(name, ABSENT) if _has_objects(content) else ABSENT
                value = revived(content, live, (name,), reviver)
                torch.save(value, file := io.BytesIO())
                file.seek(0)
            self._planner.load_bytes(item, file)


def _box_of(item: ReadItem) -> Box:
    return Box(tuple(item.storage_offsets), tuple(item.lengths))


def _file_of(data: torch.Tensor) -> io.BytesIO:
    return io.BytesIO(data.numpy().tobytes())


def _has_objects(tree: Tree) -> bool:
    return any(type(leaf) is Tagged and leaf.kind == "object" for _, leaf in leaves(tree))
