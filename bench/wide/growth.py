"""Each call on ten times the tensors, keys, checkpoints or bytes, against the same call on fewer."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import shardckpt
from bench.measure import clear, make_warm
from bench.wide.rows import Row

Calls = dict[str, Callable[[], object]]
_ABOUT_TEN = 13


def _on_tensors(folder: Path, count: int, elements: int) -> Calls:
    tree = {"model": {f"layers.{at}.weight": torch.rand(elements) for at in range(count)}}
    run, other, pt, out = folder / "run", folder / "other", folder / "in.pt", folder.parent / "out"
    shardckpt.save(tree, run, step=1)
    shardckpt.save({"model": {name: tensor + 1 for name, tensor in tree["model"].items()}}, other)
    torch.save(tree, pt)
    make_warm(folder)
    keys = [f"model.{name}" for name in tree["model"]][::2]
    return {
        "save": partial(shardckpt.save, tree, out),
        "load": partial(shardckpt.load, tree, run),
        "load with skip= of half": partial(shardckpt.load, tree, run, skip=keys),
        "read": partial(shardckpt.read, run),
        "read with keys= of half": partial(shardckpt.read, run, keys=keys),
        "verify": partial(shardckpt.verify, run),
        "diff": partial(shardckpt.diff, run, other),
        "diff with only= of half": partial(shardckpt.diff, run, other, only=keys),
        "average": partial(shardckpt.average, [run, other], out),
        "convert from pt": partial(shardckpt.convert, pt, out),
        "convert to pt": partial(shardckpt.convert, run, out / "out.pt"),
    }


def _on_checkpoints(folder: Path, count: int) -> Calls:
    tree = {"weight": torch.rand(100)}
    for step in range(count):
        shardckpt.save(tree, folder, step=step, metrics={"loss": step % 7})
    return {
        "resume": partial(shardckpt.resume, tree, folder),
        "checkpoints": partial(shardckpt.checkpoints, folder),
        "verify": partial(shardckpt.verify, folder),
        "prune": partial(shardckpt.prune, folder, keep_best={"min:loss": 2}, dry_run=True),
    }


def rows(folder: Path) -> Iterator[Row]:
    kinds: dict[str, Callable[[Path, int], Calls]] = {
        "tensors": lambda place, times: _on_tensors(place, 700 * times, 50),
        "bytes": lambda place, times: _on_tensors(place, 6, 1_300_000 * times),
        "checkpoints": lambda place, times: _on_checkpoints(place, 30 * times),
    }
    for kind, make in kinds.items():
        few, many = make(folder / "few", 1), make(folder / "many", 10)
        for name in few:
            yield Row(
                f"{name}, by {kind}", many[name], "a tenth", few[name], partial(clear, folder / "out"), _ABOUT_TEN
            )
        clear(folder)
