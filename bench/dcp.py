"""FSDP2 on two ranks through torch.distributed.checkpoint, with our storage and with its own."""

import gc
from functools import partial
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from bench.measure import Settings, Timings, clear, in_fresh_processes, interleaved, make_cold, table, target
from bench.ranks import fsdp2, on_first_rank
from shardckpt.integrations.dcp import Reader, Writer

THREADS = (1, 2, 4, 8)
OURS = "shardckpt"
# FileSystemWriter syncs its files by default.
STORAGES: dict[str, Any] = {
    OURS: (Writer, Reader),
    **{
        f"stock, thread_count={n}": (partial(dcp.FileSystemWriter, thread_count=n), dcp.FileSystemReader)
        for n in THREADS
    },
}


def _two_ranks(settings: Settings) -> Timings:
    state = dict(zip(("model", "optimizer"), get_state_dict(*fsdp2(settings.size)), strict=True))
    timings, folder = Timings(), settings.folder / "run"
    for name in interleaved(STORAGES, settings.repeats):
        writer, reader = STORAGES[name]
        on_first_rank(clear, folder)
        gc.collect()  # else a full collection, as long as half a load, falls to whichever comes next
        timings.time((name, "save"), dcp.save, state, storage_writer=writer(folder))
        on_first_rank(make_cold, folder)
        gc.collect()
        timings.time((name, "load"), dcp.load, state, storage_reader=reader(folder))
    return timings


def main(settings: Settings) -> None:
    timings = in_fresh_processes(2, _two_ranks, settings)[0]
    table(("", "Save, s", "Cold load, s"), [(name, timings[name, "save"], timings[name, "load"]) for name in STORAGES])
    for action, limit in (("save", 1), ("load", 0.7)):
        best = min(timings[name, action] for name in STORAGES if name != OURS)
        target(f"{action} / the stock storage's best", timings[OURS, action] / best, at_most=limit)
