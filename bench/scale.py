"""The metadata of a 70B model with Adam on up to 1,024 ranks, through the real planner, manifest and load plan.

No tensor exists. Each rank's report and index are made by the real code, one rank after another.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bench import round_trips
from bench.measure import Settings, clear, extra_memory, in_fresh_processes, table, target
from shardckpt.format import names
from shardckpt.format.boxes import Box, Shape, flat_boxes, whole
from shardckpt.format.copies import WEIGHTS
from shardckpt.format.index import index_name
from shardckpt.format.manifest import Manifest
from shardckpt.format.trees import tensors_in
from shardckpt.host.interpreter import unhindered
from shardckpt.host.tensors import Form, Held, Holders, Pace, Request, torch_dtype
from shardckpt.host.workspace import Workspace
from shardckpt.ranks.messages import from_wire, to_wire
from shardckpt.run.listing import Run
from shardckpt.saving.plan.assignment import Assignment, assign
from shardckpt.saving.plan.comparison import Comparison, Survey
from shardckpt.saving.plan.outline import Outline
from shardckpt.saving.plan.plan import index_of, own_part, shared_pieces
from shardckpt.saving.plan.planning import Evidence
from shardckpt.saving.rank_state import RankState
from shardckpt.shards.reading.scatter import Scatter
from shardckpt.shards.writing.digests import SHORT_BYTES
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
        return Held(Form(dtype, shape, parts[shape], True, Holders(WEIGHTS), Pace.OPTIMIZER_STEP), ())

    def fields(shape: Shape) -> dict[str, Held]:
        step = Held(Form("float32", (), (whole(()),), False, Holders(WEIGHTS), Pace.OPTIMIZER_STEP), ())
        return {"step": step, **{name: held("float32", shape) for name in ("master", "exp_avg", "exp_avg_sq")}}

    model = {name: held("bfloat16", shape) for name, shape in SHAPES.items()}
    return {"model": model, "optimizer": {"state": {f"model.{name}": fields(shape) for name, shape in SHAPES.items()}}}


def _outline(rank: int, ranks: int) -> Outline:
    return Outline(RankState(_tree(rank, ranks), {}))


def _index(rank: int, ranks: int, plan: Assignment, files: dict[str, int]) -> bytes:
    outline = _outline(rank, ranks)
    shards = pack(shared_pieces(outline, plan, rank), by_itemsize=False)
    records = [shard.record(os.urandom(16 * -(-shard.data_size // shard.chunk_size))) for shard in shards]
    files.update((record.name, record.size) for record in records)
    return index_of(shards, own_part(outline, {}, rank).fields, records)


def _commit(ranks: int, folder: Path) -> tuple[float, float]:
    """Seconds of the first rank's work, and the manifest's size in MB."""
    sent = [to_wire(_outline(rank, ranks).structure.holdings()) for rank in range(ranks)]
    start = time.perf_counter()
    with unhindered():
        comparison = Comparison(list(map(from_wire, sent)))
        to_wire(Survey(comparison.duties, comparison.duties_of))
        # The step counters are the only copies, and all are equal.
        sizes = (SHORT_BYTES * len(comparison.duties[at].tensors) for at in comparison.duties_of)
        evidence = [from_wire(to_wire(Evidence(b"", bytes(size), (), 0))) for size in sizes]
        assignment, tables = assign(comparison, comparison.copies([each.digests for each in evidence]))
        answer, contents = to_wire(assignment), tables.contents([each.shared_values for each in evidence])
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
    assert location.names() == files.keys()
    manifest = Manifest("run", 1, 1, time.time(), None, (), 64 << 20, tuple(indexes), files, contents).to_bytes()
    (location / names.MANIFEST).write(manifest)
    location.sync()
    return seconds + time.perf_counter() - start, len(manifest) / 1e6


def _plan_load(ranks: int, folder: Path) -> None:
    """A rank in the middle of a job of another size."""
    with unhindered():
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
    round_trips.report(settings.folder)
