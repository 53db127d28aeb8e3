"""The metadata of a 70B model with Adam on up to 1,024 ranks, through the real planner, manifest and load plan.

No tensor exists. Each rank's report and index are made by the real code, one rank after another.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from shardckpt.saving.description import Description, RankState

from bench.measure import Settings, clear, extra_memory, in_fresh_processes, table, target
from shardckpt.format import names
from shardckpt.format.boxes import Box, Shape, flat_boxes, whole
from shardckpt.format.index import index_name
from shardckpt.format.manifest import Manifest
from shardckpt.format.trees import tensors_in
from shardckpt.host.tensors import Form, Held, Pace, Request, Sharing, torch_dtype
from shardckpt.host.workers import paused_collection
from shardckpt.host.workspace import Workspace
from shardckpt.ranks.messages import from_wire, to_wire
from shardckpt.run.listing import Run
from shardckpt.saving.plan.assignment import Assignment, assign
from shardckpt.saving.plan.merging import merge
from shardckpt.saving.plan.plan import assigned_pieces, indexes_of
from shardckpt.shards.reading.scatter import Scatter
from shardckpt.shards.writing.packing import pack
from shardckpt.storage.location import locate

RANKS = (128, 256, 512, 1024)
WIDTH, HIDDEN, VOCABULARY, LAYERS = 8192, 28672, 128256, 80
LAYER = {
    **{"q": (WIDTH, WIDTH), "k": (1024, WIDTH), "v": (1024, WIDTH), "o": (WIDTH, WIDTH)},
    **{"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN), "norm1": (WIDTH,), "norm2": (WIDTH,)},
}
SHAPES: dict[str, Shape] = {
    **{"embed": (VOCABULARY, WIDTH), "norm": (WIDTH,), "head": (VOCABULARY, WIDTH)},
    **{f"layers.{at}.{name}.weight": shape for at in range(LAYERS) for name, shape in LAYER.items()},
}


def _boxes(shape: Shape, rank: int, ranks: int) -> Iterator[Box]:
    """As ZeRO-3 splits: equal flat ranges."""
    volume = whole(shape).volume
    share = -(-volume // ranks)
    return flat_boxes(whole(shape), min(rank * share, volume), min((rank + 1) * share, volume))


def _tree(rank: int, ranks: int) -> dict[str, Any]:
    parts = {shape: tuple(_boxes(shape, rank, ranks)) for shape in set(SHAPES.values())}

    def held(dtype: str, shape: Shape) -> Held:
        return Held(Form(dtype, shape, parts[shape], Sharing.SHARDED, Pace.OPTIMIZER_STEP), ())

    def fields(shape: Shape) -> dict[str, Held]:
        step = Held(Form("float32", (), (whole(()),), Sharing.REPLICATED, Pace.OPTIMIZER_STEP), ())
        return {"step": step, **{name: held("float32", shape) for name in ("master", "exp_avg", "exp_avg_sq")}}

    model = {name: held("bfloat16", shape) for name, shape in SHAPES.items()}
    return {"model": model, "optimizer": {"state": {f"model.{name}": fields(shape) for name, shape in SHAPES.items()}}}


def _described(rank: int, ranks: int) -> Description:
    return Description(RankState(_tree(rank, ranks), {}, None, {}, None), rank)


def _index(rank: int, ranks: int, plan: Assignment, files: dict[str, int]) -> bytes:
    description = _described(rank, ranks)
    shards = pack(assigned_pieces(description, plan, rank), by_itemsize=False)
    records = [shard.record(os.urandom(16 * -(-shard.data_size // shard.chunk_size))) for shard in shards]
    files.update((record.name, record.size) for record in records)
    return indexes_of(shards, description.own_fields, records)[0]


def _commit(ranks: int, folder: Path) -> tuple[float, float]:
    """Seconds of the first rank's work, and the manifest's size in MB."""
    sent = [to_wire(_described(rank, ranks).holdings) for rank in range(ranks)]
    start = time.perf_counter()
    with paused_collection():
        reports = list(map(from_wire, sent))
        merged = merge([report.outline for report in reports])
        assignment, tables = assign(merged, reports)
        answer, contents = to_wire(assignment), tables.contents(merged)
    seconds, plan, indexes = time.perf_counter() - start, from_wire(answer), []
    files: dict[str, int] = {}
    folder.mkdir(parents=True)
    for rank in range(ranks):
        data = _index(rank, ranks, plan, files)
        indexes.append(index_name(data))
        files[indexes[-1]] = (folder / indexes[-1]).write_bytes(data)
    for name, size in files.items():
        with open(folder / name, "ab") as file:
            file.truncate(size)  # sparse
    os.sync()
    start, location = time.perf_counter(), locate(folder)
    assert location.list().keys() == files.keys()
    manifest = Manifest("run", 1, 1, time.time(), None, (), 64 << 20, tuple(indexes), files, contents).to_bytes()
    (location / names.MANIFEST).write(manifest)
    location.sync()
    assert Run(location.parent).last_good  # as retention does next
    return seconds + time.perf_counter() - start, len(manifest) / 1e6


def _plan_load(ranks: int, folder: Path) -> None:
    """A rank in the middle of a job of another size."""
    with paused_collection():
        checkpoint = Run(locate(folder)).committed[0].open(Workspace())
        requests = [
            Request(tensor, box, torch.empty(box.size, dtype=torch_dtype(tensor.dtype), device="meta"))
            for _, tensor in tensors_in(checkpoint.tree)
            for box in (_boxes(tensor.shape, ranks // 3, ranks * 3 // 4) if tensor.shape else [whole(())])
        ]
        checkpoint.require(shard.name for shard in Scatter(checkpoint, requests).wanted)


def _measure_load(ranks: int, folder: Path) -> tuple[float, float]:
    memory = extra_memory(_plan_load, ranks, folder)
    start = time.perf_counter()
    _plan_load(ranks, folder)
    return time.perf_counter() - start, memory * 1.048576


def main(settings: Settings) -> None:
    rows, folder = [], settings.folder / "run/step-00000001"
    for ranks in RANKS:
        rows.append((ranks, *_commit(ranks, folder), *in_fresh_processes(0, _measure_load, ranks, folder)[0]))
        clear(folder.parent)
    table(("Ranks", "Plan and commit, s", "Manifest, MB", "One rank's load plan, s", "Its memory, MB"), rows)
    for what, column, limit in (("commit, s", 1, 5), ("load plan, s", 3, 2), ("load plan, MB", 4, 300)):
        target(f"{RANKS[-1]:,} ranks: {what}", rows[-1][column], at_most=limit)
