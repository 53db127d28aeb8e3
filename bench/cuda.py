"""Snapshots of 14 GB on a GPU, beside the bandwidth of one copy into pinned memory."""

import torch

import shardckpt
from bench.measure import MIB, Settings, Timings, clear, table, target
from bench.states import size_of, training_state


def main(settings: Settings) -> None:
    state, timings = training_state("cuda", layers=159), Timings()
    size, folder = size_of(state), settings.folder / "run"
    source = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    pinned = torch.empty_like(source, device="cpu").pin_memory()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    shardckpt.save_async(state, folder, memory_budget=2 * size).result()  # pins the snapshot
    for _ in range(settings.repeats):
        timings.time("pinned", pinned.copy_, source, non_blocking=True)
        for overlap in (False, True):
            clear(folder)
            timings.time(overlap, shardckpt.save_async, state, folder, overlap=overlap, memory_budget=2 * size).result()
    limit, snapshot = source.nbytes / timings["pinned"] / 1e9, size / timings[False] / 1e9
    table(
        (torch.cuda.get_device_name(), "GB/s"), [("pinned copy", limit), (f"snapshot of {size / 1e9:.1f} GB", snapshot)]
    )
    target("snapshot / pinned copy", snapshot / limit, at_least=0.9)
    target("blocked with overlap, ms", timings[True] * 1e3, at_most=20)
    target("extra GPU memory, MiB", (torch.cuda.max_memory_allocated() - before) / MIB, at_most=256)
