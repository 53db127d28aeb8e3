"""Snapshots of some 7,650 tensors, beside the bandwidth of one copy into pinned memory."""

from functools import partial

import shardckpt
from bench.cuda import device
from bench.measure import MIB, Settings, Timings, clear, table, target
from bench.states import flat_tensors, size_of, training_state

LAYERS = 159


def main(settings: Settings) -> None:
    state, timings = training_state(settings.device, LAYERS, settings.size), Timings()
    size, folder = size_of(state), settings.folder / "run"
    copy = device.pinned_copy_seconds(size, settings)
    save = partial(shardckpt.save_async, state, folder, memory_budget=2 * size + 256 * MIB)
    before = device.reset_peak_memory()
    save().result()  # pins the snapshot
    for _ in range(settings.repeats):
        clear(folder)
        timings.time("snapshot", save).result()
        clear(folder)
        timings.time_on_host("overlap", save, overlap=True).result()
    times = {"one pinned copy": copy, "save_async": timings["snapshot"]}
    rows = [(name, seconds * 1e3, size / seconds / 1e9) for name, seconds in times.items()]
    table((f"{size / 1e9:.2f} GB in {len(flat_tensors(state)):,} tensors", "ms", "GB/s"), rows)
    target("snapshot's bandwidth / one pinned copy's", copy / timings["snapshot"], at_least=0.9)
    target("blocked with overlap, ms", timings["overlap"] * 1e3, at_most=20)
    target("extra GPU memory, MiB", (device.peak_memory() - before) / MIB, at_most=256)
