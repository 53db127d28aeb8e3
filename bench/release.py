"""Today's code beside the last release, which it takes from git. The two take turns, each in processes of its own."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import xxhash

import shardckpt
from bench.measure import (
    Settings,
    Timings,
    clear,
    extra_memory,
    in_fresh_processes,
    interleaved,
    make_cold,
    table,
    target,
)
from bench.ranks import setup
from bench.states import Gpt2, flat_tensors, training_state, with_adamw

RELEASE, COMMIT = "1.1.21", "7c458f3"
ROOT = Path(__file__).parent.parent
RANKS = {"one rank": 0, "FSDP2": 2, "ZeRO-2": 2, "ZeRO-3": 2, "DDP": 2}
COLUMNS = ("Save, s", "Cold load, s", "save_async blocks, s", "Extra MiB a rank")
HASHING = "one hashing pass"
_ROUNDS = 2
_NOISE = 1.05  # what two runs of the same code differ by


def _state(kind: str, size: float | None) -> Any:
    if kind == "DDP":
        torch.manual_seed(0)
        return with_adamw(torch.nn.parallel.DistributedDataParallel(Gpt2(size=size)))
    return setup(kind, size)[0] if RANKS[kind] else training_state(size=size)


def _once(action: Any, folder: Path) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        action(folder)


def _hash_all(state: Any) -> None:
    for tensor in flat_tensors(state).values():
        xxhash.xxh3_128_digest(tensor.numpy())


def _measure(kind: str, source: Path, settings: Settings) -> Timings:
    assert Path(shardckpt.__file__).is_relative_to(source)
    state, timings, run = _state(kind, settings.size), Timings(), settings.folder / "run"
    save = partial(shardckpt.save, step=1)
    timings.samples[COLUMNS[3]].append(max(extra_memory(call, state, run) for call in (save, shardckpt.resume)))
    for _ in range(settings.repeats):
        timings.time("clearing", _once, clear, run)
        timings.time(COLUMNS[0], save, state, run)
        _once(make_cold, run)
        timings.time(COLUMNS[1], shardckpt.resume, state, run)
    shardckpt.save_async(state, run).result()  # allocates the snapshot
    for _ in range(settings.repeats):
        timings.time(COLUMNS[2], shardckpt.save_async, state, run).result()
        if kind == "DDP":
            timings.time(HASHING, _hash_all, state)
    timings.time("clearing", _once, clear, run)
    return timings


def _released_source(folder: Path) -> Path:
    archive = folder / "release.tar"
    subprocess.run(["git", "archive", "--output", archive, COMMIT, "shardckpt"], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, folder / "release")
    return folder / "release"


def main(settings: Settings) -> None:
    sources, rows = {"today": ROOT, RELEASE: _released_source(settings.folder)}, []
    for kind, ranks in RANKS.items():
        found = {name: Timings() for name in sources}
        for name in interleaved(sources, _ROUNDS):
            sys.path.insert(0, str(sources[name]))  # new processes inherit it
            for timings in in_fresh_processes(ranks, _measure, kind, sources[name], settings):
                for key, samples in timings.samples.items():
                    found[name].samples[key] += samples
            del sys.path[0]
        rows += [(kind, name, *(found[name][column] for column in COLUMNS)) for name in sources]
        today, released = found.values()
        if kind == "DDP":
            more = today[COLUMNS[2]] - released[COLUMNS[2]]
            target(f"DDP: comparing replicas / {HASHING} of {today[HASHING]:.3f} s", more / today[HASHING], at_most=1)
            continue
        for column in COLUMNS:
            target(f"{kind}: {column} / {RELEASE}'s", today[column] / released[column], at_most=_NOISE)
    table(("", "", *COLUMNS), rows)
