"""Translates what 1.0 and 1.1 wrote: above all, how they stored what differs between ranks.

| They wrote | It becomes |
|---|---|
| `per-rank` in the tree | Values of which each rank may have its own. Only its index says whether it has. |
| The same with the role `replica` | Replicas |
| `own_copies`: a `part` and a `seat` beside a shared DTensor | Replicas if one mesh held all, or else weights |
"""

from collections.abc import Callable, Iterator
from itertools import accumulate
from math import prod
from typing import Any

from shardckpt.format.boxes import Box, parse_boxes
from shardckpt.format.copies import REPLICAS, SHARED, VALUES, WEIGHTS, Copies, Part
from shardckpt.format.envelope import typed
from shardckpt.format.index import Index
from shardckpt.format.manifest import Layout, Manifest, Role
from shardckpt.format.trees import leaves, lookup
from shardckpt.format.values import PER_RANK, Path, Tagged, Tree
from shardckpt.shards.reading.stored import Block, JoinedTensor, StoredTensor
from shardckpt.text import dotted, shown

_DRIFTED = "replica"


def unrecorded_part(index: Index, number: int, outer: Box) -> tuple[Box, ...] | None:
    """Up to 1.1.6, only its pieces showed that a rank's own tensor was a part. None where it is whole."""
    boxes = tuple(piece.box for piece in index.pieces.get(number, ()))
    return boxes if sum(box.volume for box in boxes) < outer.volume else None


def remark_on_lost_copies(manifest: Manifest) -> str | None:
    if not manifest.unequal or manifest.own_copies or "copies" in manifest.requires:
        return None
    return (
        "has only one rank's values of DTensors that differed between the ranks. If those ranks were pipeline stages, "
        "the other stages' values are lost."
    )


def weights_of_engines(tree: Tree, places: dict[Path, Path]) -> dict[str, str]:
    """Of an engine in a record, 1.1 saved only the weights, in the engine's place. They go to its model."""
    renames = {}
    for model, engine in places.items():
        saved = lookup(tree, engine)
        if (
            model != engine
            and isinstance(saved, dict)
            and {str(name).partition(".")[0] for name in saved} == {"module"}
        ):
            renames[dotted(engine)] = dotted(model)
    return renames


class OlderCopies:
    def __init__(
        self, manifest: Manifest, tree: Tree, roles: dict[Path, Role], stored: Callable[[int], dict[Path, Tree]]
    ) -> None:
        self._manifest, self._tree, self._roles, self._stored = manifest, tree, roles, stored
        self._ranks = range(len(manifest.indexes))
        self._parts: dict[int, dict[Path, Tree]] = {}

    def copies(self) -> dict[Path, Copies]:
        found = {}
        each_its_own = tuple(self._ranks)
        for path, leaf in leaves(self._tree) if len(self._ranks) > 1 else ():
            if type(leaf) is Tagged and leaf == PER_RANK:
                has_drifted = path in self._roles and self._roles[path].kind == _DRIFTED
                found[path] = Copies(REPLICAS if has_drifted else VALUES, each_its_own)
        return found | dict(self._dtensor_copies() if self._manifest.own_copies else ())

    def own_values(self, rank: int) -> dict[Path, Tree]:
        return self._stored(rank) | self._parts.get(rank, {})

    def _dtensor_copies(self) -> Iterator[tuple[Path, Copies]]:
        by_path: dict[Path, dict[int, Any]] = {}
        for rank in self._ranks:
            for path, value in self._stored(rank).items():
                if isinstance(lookup(self._tree, path), StoredTensor):
                    by_path.setdefault(path, {})[rank] = value
        for path, owners in by_path.items():
            yield path, self._dtensor_copy(path, owners)

    def _dtensor_copy(self, path: Path, owners: dict[int, Any]) -> Copies:
        """Nothing says which boxes a rank held that had the shared values, so those are left empty."""
        shared = lookup(self._tree, path)
        sources = [SHARED] * len(self._ranks)
        parts = [Part(0, ())] * len(self._ranks)
        kind = REPLICAS
        for rank, value in owners.items():
            mesh_shape, partners, boxes = value["seat"]
            boxes = tuple(box for box in parse_boxes(boxes) if box.volume)
            if prod(mesh_shape) < len(self._ranks):
                kind = WEIGHTS
            copy = 1 + int.from_bytes(typed(partners, bytes)[:4], "little")
            sources[rank], parts[rank] = rank, Part(copy, boxes)
            self._parts.setdefault(rank, {})[path] = _in_the_whole(value["part"], boxes, shared, path)
        return Copies(kind, tuple(sources), tuple(parts))


def _in_the_whole(local: Tree, boxes: tuple[Box, ...], like: StoredTensor, path: Path) -> StoredTensor:
    """A DTensor's local tensor has its boxes side by side, in their order on each axis."""
    misfit = ValueError(f"a copy of {shown(path)} does not fit its boxes")
    if not isinstance(local, StoredTensor) or len(local.shape) != len(like.shape):
        raise misfit
    starts = []
    for axis, size in enumerate(local.shape):
        runs = dict.fromkeys((box.offset[axis], box.size[axis]) for box in boxes)
        ends = list(accumulate((length for _, length in runs), initial=0))
        if ends[-1] != size:
            raise misfit
        starts.append({start: at for (start, _), at in zip(runs, ends, strict=False)})
    blocks = []
    for box in boxes:
        local_offset = tuple(on_axis[at] for on_axis, at in zip(starts, box.offset, strict=True))
        blocks.append(Block(local, Box(local_offset, box.size), box.offset))
    rank = local.layout.boxes[0][0]
    return JoinedTensor(local, Layout(like.shape, tuple((rank, box) for box in boxes)), True, lambda _: blocks)
