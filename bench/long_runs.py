"""A small save beside 10 checkpoints and beside 1,000, and what the scan for NaN and Inf costs a large one."""

import itertools
from typing import Any
from unittest.mock import patch

import torch

import shardckpt
from bench.measure import Settings, Timings, clear, interleaved, table, target
from bench.states import training_state
from shardckpt.shards.writing.non_finite import Scan

SIZES = (10, 1000)
RETENTIONS: dict[str, dict[str, Any]] = {
    "all are kept": {},
    "keep, keep_every and keep_best": {"keep": 2, "keep_every": 2, "keep_best": "min:loss"},
}


def _cost_of_the_scan(settings: Settings) -> None:
    state, timings, folder = training_state(settings.device, size=settings.size), Timings(), settings.folder / "large"
    scans = {"with the scan": Scan.findings, "without": lambda *_: ()}
    for name in interleaved(scans, 3 * settings.repeats):
        shardckpt.release_buffers()  # and with them the plan, which knows what has been scanned
        with patch.object(Scan, "findings", scans[name]):
            timings.time(name, shardckpt.save, state, folder)
            clear(folder)
            shardckpt.save_async(state, folder).result()
            timings.time((name, "async"), shardckpt.save_async, state, folder, reuse=False).result()
            clear(folder)
    rows = [(name, timings[name], timings[name, "cpu"], timings[name, "async"]) for name in scans]
    table(("GPT-2 with AdamW", "Save, s", "Its CPU, s", "save_async blocks, s"), rows)
    target("save with the scan / without", timings["with the scan"] / timings["without"], at_most=1.1)


def main(settings: Settings) -> None:
    state, timings, steps = {"w": torch.zeros(4)}, Timings(), itertools.count(2, 2)

    def save(name: str, size: int, step: int) -> None:
        state["w"] += 1
        shardckpt.save(state, settings.folder / f"{name} {size}", step=step, metrics={"loss": step}, **RETENTIONS[name])

    runs = list(itertools.product(RETENTIONS, SIZES))
    for name, size in runs:
        for _ in range(size):
            save(name, size, next(steps))
    for name, size in interleaved(runs, 5 * settings.repeats):
        timings.time((name, size), save, name, size, next(steps) + 1)  # odd, so that keep_every does not keep it
    rows = [(name, *(timings[name, size] * 1e3 for size in SIZES)) for name in RETENTIONS]
    table(("", *(f"Beside {size:,}, ms" for size in SIZES)), rows)
    for name, few, many in rows:
        target(f"beside 1,000 / beside 10 ({name})", many / few, at_most=2)
    _cost_of_the_scan(settings)
