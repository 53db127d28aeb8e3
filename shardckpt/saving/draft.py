"""A checkpoint that is planned and not yet written."""

import time
from typing import Any, NamedTuple

from shardckpt.format import envelope
from shardckpt.format.index import index_bytes
from shardckpt.format.manifest import COMPRESSION, Manifest, Role
from shardckpt.format.values import Path, encode
from shardckpt.ranks.team import Team
from shardckpt.saving.coordinator import Draft
from shardckpt.saving.planner import Description, Numbering, Planner
from shardckpt.stream.devices import Transfers
from shardckpt.stream.packing import pack, parts_of
from shardckpt.stream.writer import SHARD_BYTES, Job
from shardckpt.text import dotted


class RankState(NamedTuple):
    """What one rank has to save. Its tensors are Held."""

    tree: Any
    roles: dict[Path, Role]
    partial: str | None
    own_values: dict[Path, Any]
    generators: Any


class TreeDraft(Draft):
    """Making it settles everything with the other ranks and encodes every plain value. No tensor is copied yet."""

    def __init__(self, team: Team, state: RankState, step: int | None, compress: bool) -> None:
        self.step = step
        self._partial = state.partial
        self._requires = (COMPRESSION,) if compress else ()
        own = Numbering()
        self._own = {
            "rank": team.rank,  # also keeps apart the indexes of ranks that store nothing
            "own_values": encode(state.own_values, lambda tensor, path: -1 - own(tensor, (*path[0], *path[1:]))),
            "own_tensors": [(tensor.dtype, tensor.shape, tensor.device) for tensor in own.tensors],
            "generators": encode(state.generators, own),
        }
        envelope.require_room(envelope.pack(self._own))
        description, self._planner = Description(state.tree, state.roles), Planner()
        parts = list(description.parts(team.exchange(description.report, self._planner.plan), team.rank))
        for at, (tensor, path) in enumerate(zip(own.tensors, own.paths, strict=True)):
            for box, source in tensor.parts:
                parts += parts_of(-1 - at, f"{dotted(path)}@rank{team.rank}", tensor, box, source)
        transfers = Transfers({part.source.device for part in parts if hasattr(part.source, "is_cpu")})
        self.shards = pack(parts, transfers, by_itemsize=compress)
        self.jobs = [Job(len(shard.header) + shard.data_size, shard) for shard in self.shards]

    def indexes(self) -> list[bytes]:
        pieces = [[(part.number, part.box, part.length) for part in shard.parts] for shard in self.shards]
        return [
            index_bytes(
                [(job.record, own) for job, own in zip(self.jobs, pieces, strict=True) if job.record], self._own
            )
        ]

    def manifest(self, run: str, sequence: int, indexes: tuple[str, ...], files: dict[str, int]) -> bytes:
        fields = (
            self.step,
            time.time(),
            self._partial,
            self._requires,
            SHARD_BYTES,
            indexes,
            files,
            self._planner.contents,
        )
        return Manifest(run, sequence, *fields).to_bytes()
