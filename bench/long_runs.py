"""A small save beside 10 checkpoints and beside 1,000, and what the search for NaN costs a large one."""

import itertools
import time
from typing import Any

import torch

import shardckpt
from bench.measure import Settings, Timings, clear, interleaved, table, target
from bench.states import training_state
from shardckpt.shards.writing.nan import NanSample

SIZES = (10, 1000)
RETENTIONS: dict[str, dict[str, Any]] = {
    "all are kept": {},
    "keep, keep_every and keep_best": {"keep": 2, "keep_every": 2, "keep_best": "min:loss"},
}


def _share_of_the_nan_search(settings: Settings) -> float:
    state, names_in, spent = training_state(settings.device, size=settings.size), NanSample.names_in, []

    def timed(sample: NanSample, shard: memoryview) -> tuple[str, ...]:
        start = time.thread_time()
        found = names_in(sample, shard)
        spent.append(time.thread_time() - start)
        return found

    NanSample.names_in = timed
    (timings := Timings()).time("save", shardckpt.save, state, settings.folder / "large")
    NanSample.names_in = names_in
    clear(settings.folder / "large")
    return sum(spent) / timings["save"]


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
    target("search for NaN / a save of GPT-2", _share_of_the_nan_search(settings), at_most=0.02)
