"""A rank's own values of the DTensors whose copies differed between the ranks that saved them."""

from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.errors import DamagedError
from shardckpt.format.boxes import whole
from shardckpt.format.values import Tree, lookup
from shardckpt.host.tensors import Held, Request
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.state.frameworks import dtensor, questions
from shardckpt.text import shown


class OwnCopies:
    def __init__(self, checkpoint: OpenCheckpoint, rank: int | None) -> None:
        """`rank` is None at another world size."""
        self.are_given_back = checkpoint.manifest.own_copies and rank is not None
        own = checkpoint.own_values(rank) if rank is not None and self.are_given_back else {}
        # By the shared tensor and not by path, which a renaming or a pairing of optimizer state changes.
        self._copies = {
            shared: (path, copy)
            for path, copy in own.items()
            if isinstance(shared := lookup(checkpoint.tree, path), StoredTensor)
        }

    def request_for(self, held: Held, saved: Tree) -> Request | None:
        """None where the shared tensor is to be read. With another split, own values would set new replicas apart."""
        if saved not in self._copies or not questions.is_facade(held.wrapper):
            return None
        path, copy = self._copies[saved]
        if lookup(copy, ("seat",)) != dtensor.seat_of(held.wrapper):
            return None
        part, local = lookup(copy, ("part",)), dtensor.local_elements(held.wrapper).detach()
        if not isinstance(part, StoredTensor) or part.shape != tuple(local.shape):
            raise DamagedError(
                f"{saved.checkpoint.folder} is malformed: a copy of {shown(path)} does not fit its boxes."
            )
        return Request(part, whole(part.shape), local)
