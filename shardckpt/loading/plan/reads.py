"""The reads of one load, as data.

To check first, a first pass reads everything and fills only new tensors. The second pass then fills the live ones.
"""

from collections.abc import Callable
from itertools import repeat

import torch

from shardckpt.checkpoint.view import View
from shardckpt.format.boxes import intersect, whole
from shardckpt.format.index import ShardRecord
from shardckpt.host.tensors import CPU, Held, Pace, Request, allocate
from shardckpt.host.workers import ProgressCallback
from shardckpt.loading.plan.casts import CastGuard, narrowing, stored_boxes
from shardckpt.shards.joint import Joint, fill_by_group
from shardckpt.shards.reading.kept import KeptShards
from shardckpt.shards.reading.mending import Mending
from shardckpt.shards.reading.scatter import Scatter
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state.tensors.axis_orders import Order
from shardckpt.state.tensors.subclasses import PLAIN_TYPES

_QUICK_TO_READ_TWICE = 32 << 20
Saved = StoredTensor | Joint  # a tensor of the checkpoint, or one that is made from several


class Reads:
    def __init__(self, view: View, accelerator: Callable[[], torch.device]) -> None:
        self._view, self._accelerator = view, accelerator
        self.requests: list[Request] = []
        self.to_clear: list[torch.Tensor] = []  # zeroed first
        self.axis_orders: dict[int, Order] = {}  # by the id of a saved tensor
        self._new: dict[Saved, torch.Tensor] = {}
        self._new_memory: dict[int, torch.Tensor] = {}  # by address; nobody sees it before the steps
        self._first: Scatter | None = None
        self._second: Scatter | None = None
        self._frozen: set[Saved] = set()  # those that go into frozen weights
        self._mending = Mending({})
        self._kept: KeptShards | None = None
        self._read_twice: set[ShardRecord] = set()

    def new_tensor(self, saved: Saved, device: torch.device | None = None) -> torch.Tensor:
        """By default on the kind of device that it was saved from. Tensors that were tied are tied again."""
        if saved not in self._new:
            if device is None:
                device = self._accelerator() if getattr(saved, "device", "cpu") != "cpu" else CPU
            self._new[saved] = allocate(saved.dtype, saved.shape, device, self.axis_orders.get(id(saved)))
            self.note_new(self._new[saved])
            self.requests.append(Request(saved, whole(saved.shape), self._new[saved]))
            self._view.note_read(saved, [whole(saved.shape)])
        return self._new[saved]

    def note_new(self, tensor: torch.Tensor) -> None:
        """Says that it was made for this load, so that filling it changes nothing of the target."""
        if type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided:
            self._new_memory[_memory_of(tensor)] = tensor

    def into(self, held: Held, saved: Saved, clear: bool = False) -> None:
        """Where the shapes differ, it reads the overlap. The rest keeps its values or, with `clear`, becomes zero."""
        if saved.shape == held.shape:
            self.requests += map(Request, repeat(saved), held.form.boxes, held.data)
            if held.form.pace is Pace.FROZEN:
                self._frozen.add(saved)
            self._view.note_read(saved, held.form.boxes)
            return
        self._view.note_read(saved, held.form.boxes if held.form.is_split else [whole(saved.shape)])
        for box, part in held.parts:
            if overlap := intersect(box, whole(saved.shape)):
                self.requests.append(Request(saved, overlap, part[overlap.slices_in(box)]))
            if clear and overlap != box:
                self.to_clear.append(part)

    @property
    def overwritten(self) -> list[torch.Tensor]:
        """The memory of the target that the reads change."""
        return [out for out in (*(each.out for each in self.requests), *self.to_clear) if not self._is_new(out)]

    def _is_new(self, tensor: torch.Tensor) -> bool:
        return bool(self._new_memory) and _memory_of(tensor) in self._new_memory

    @property
    def mended(self) -> list[str]:
        """The damaged shards whose right bytes the target had."""
        return sorted(self._mending.mended)

    @property
    def has_first_pass(self) -> bool:
        return self._first is not None

    def locate(self, own: list[Request], check_first: bool, report: Callable[[str], object]) -> None:
        """Finds each request's pieces, and sees that their shards are there. `report` is told of ruinous casts.

        `own` are those that this rank reads by itself.
        """
        checkpoint, casts = self._view.checkpoint, narrowing(own)
        if casts and not check_first:
            check_first = sum(each.tensor.nbytes for each in own) <= _QUICK_TO_READ_TWICE

        early: list[Request] = []
        late: list[Request] = []
        for request in own:
            if type(request.tensor) is not Joint:
                (early if check_first and self._is_new(request.out) else late).append(request)
        self._second = scatter = Scatter(checkpoint, late)
        if check_first:
            self._first = scatter = self._first_pass(early, self._second)
        frozen = [each for each in late if each.tensor in self._frozen and not self._is_new(each.out)]
        self._mending = Mending(Scatter(checkpoint, frozen).wanted)
        self._second.mending = scatter.mending = self._mending
        CastGuard(self._view.tree, report).watch(scatter, casts)
        checkpoint.require(shard.name for shard in scatter.wanted)

    def _first_pass(self, early: list[Request], second: Scatter) -> Scatter:
        first, for_joints = Scatter(second.checkpoint, early), Scatter(second.checkpoint, [])
        joints = (request for request in self.requests if type(request.tensor) is Joint)
        for stored, box in {each for request in joints for each in stored_boxes(request)}:
            for_joints.inspect(stored, box)
        for later in (second, for_joints):
            first.verify(later.wanted)
            self._read_twice.update(later.wanted)
        return first

    def check(self, progress: ProgressCallback | None) -> None:
        """The first pass. It changes nothing of the target."""
        if self._first:
            checkpoint = self._view.checkpoint
            wanted = {shard: spans for shard, spans in self._first.wanted.items() if shard in self._read_twice}
            checkpoint.locator = self._kept = KeptShards(checkpoint.locator, wanted)
            self._clear(new=True)
            self._first.run(progress, threads=self._kept.threads)
            self._kept.end_first_reading()
            mending = self._mending  # the intact shards can now go straight into place
            mending.spans = {shard: spans for shard, spans in mending.spans.items() if shard.name in mending.mended}

    def fill(self, progress: ProgressCallback | None) -> None:
        assert self._second
        self._clear(new=False)
        self._second.run(None if self._first else progress)
        fill_by_group(each for each in self.requests if type(each.tensor) is Joint)
        self.close()

    def _clear(self, new: bool) -> None:
        """Zeroes what is new, or else all that is left."""
        now = [part for part in self.to_clear if not new or self._is_new(part)]
        self.to_clear = [part for part in self.to_clear if new and not self._is_new(part)]
        with torch.no_grad():
            for part in now:
                part.zero_()

    def close(self) -> None:
        if self._kept:
            self._kept.close()


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
