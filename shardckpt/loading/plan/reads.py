"""The reads of one load, as data."""

from itertools import repeat

import torch

from shardckpt.checkpoint.view import View
from shardckpt.format.boxes import intersect, whole
from shardckpt.host.tensors import Held, Request, allocate
from shardckpt.host.workers import ProgressCallback
from shardckpt.shards.joint import Joint, fill_by_group
from shardckpt.shards.reading.scatter import Scatter
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state.tensors.axis_orders import Order

Saved = StoredTensor | Joint  # a tensor of the checkpoint, or one that is made from several


class Reads:
    def __init__(self, view: View) -> None:
        self._view = view
        self.requests: list[Request] = []
        self.to_clear: list[torch.Tensor] = []  # zeroed first
        self.axis_orders: dict[int, Order] = {}  # by the id of a saved tensor
        self._new: dict[Saved, torch.Tensor] = {}
        self._scatter: Scatter | None = None

    def new_tensor(self, saved: Saved, device: torch.device | None = None) -> torch.Tensor:
        """By default on the kind of device that it was saved from. Tensors that were tied are tied again."""
        if saved not in self._new:
            was_on_gpu = isinstance(saved, StoredTensor) and saved.device == "cuda"
            saved_on = "cuda" if was_on_gpu and torch.cuda.is_available() else "cpu"
            self._new[saved] = allocate(saved.dtype, saved.shape, device or saved_on, self.axis_orders.get(id(saved)))
            self.requests.append(Request(saved, whole(saved.shape), self._new[saved]))
            self._view.note_read(saved, [whole(saved.shape)])
        return self._new[saved]

    def into(self, held: Held, saved: Saved, clear: bool = False) -> None:
        """Where the shapes differ, it reads the overlap. The rest keeps its values or, with `clear`, becomes zero."""
        if saved.shape == held.shape:
            self.requests += map(Request, repeat(saved), held.form.boxes, held.data)
            self._view.note_read(saved, held.form.boxes)
            return
        self._view.note_read(saved, held.form.boxes if held.form.is_split else [whole(saved.shape)])
        for box, part in held.parts:
            if overlap := intersect(box, whole(saved.shape)):
                self.requests.append(Request(saved, overlap, part[overlap.slices_in(box)]))
            if clear and overlap != box:
                self.to_clear.append(part)

    def locate(self) -> None:
        """Finds each request's pieces, and sees that their shards are there."""
        checkpoint = self._view.checkpoint
        self._scatter = Scatter(checkpoint, [each for each in self.requests if type(each.tensor) is not Joint])
        checkpoint.require(shard.name for shard in self._scatter.wanted)

    def run(self, progress: ProgressCallback | None) -> None:
        assert self._scatter
        with torch.no_grad():
            for part in self.to_clear:
                part.zero_()
        self._scatter.run(progress)
        fill_by_group(each for each in self.requests if type(each.tensor) is Joint)
