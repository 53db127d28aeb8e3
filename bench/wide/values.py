"""Plain data, beside pickle."""

import random
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import shardckpt
from bench.wide.rows import Input, Row, torch_save


def _load_anew(kind: type, run: Any) -> None:
    shardckpt.load({"data": kind()}, run)


def rows(given: Input) -> Iterator[Row]:
    count, draw = int(2e6 * given.gigabytes), random.Random(0)
    kinds = {
        "a list of floats": [draw.random() for _ in range(count)],
        "a dict of numbers": {f"sample {at}": draw.random() for at in range(count // 5)},
        "a replay buffer": deque((draw.randbytes(900), at % 4, draw.random(), False) for at in range(count // 20)),
        "small arrays": [np.full(30, draw.random()) for _ in range(count // 20)],
    }
    for name, data in kinds.items():
        tree = {"data": data}
        ours, stock = partial(shardckpt.save, tree), partial(torch_save, tree)
        saves = partial(ours, given.out / "run"), "torch.save, fsync", partial(stock, given.out / "data.pt")
        yield Row(f"save {name}", *saves, given.empty_out)
        run, file = given.saved(name, ours), given.saved(f"{name}.pt", stock)
        peer = "torch.load", partial(torch.load, file, weights_only=False)
        limit = given.if_large(2) if name == "a list of floats" else None
        yield Row(f"read {name}", partial(shardckpt.read, run), *peer, target=limit)
        yield Row(f"load {name}", partial(_load_anew, type(data), run), *peer, target=limit)
