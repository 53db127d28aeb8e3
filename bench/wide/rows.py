"""What a row of the suite is, and the inputs that rows are made from."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import nn

import shardckpt
from bench.measure import clear, make_warm


class Row(NamedTuple):
    name: str
    ours: Callable[[], object]
    against: str
    peer: Callable[[], object]
    before: Callable[[], object] = lambda: None  # each call, untimed
    target: float | None = None


def network(gigabytes: float, seed: int = 0) -> nn.Sequential:
    """Blocks of a narrow and a wide layer with a norm. Their sizes follow from the total, and are no powers of two."""
    torch.manual_seed(seed)
    blocks = max(2, round(37 * gigabytes**0.5))
    width = int((gigabytes * 1e9 / 4 / 6 / blocks) ** 0.5)
    layers = ((nn.Linear(width, 3 * width), nn.Linear(3 * width, width), nn.LayerNorm(width)) for _ in range(blocks))
    return nn.Sequential(*(layer for block in layers for layer in block))


def synced(*files: Path) -> None:
    for file in files:
        descriptor = os.open(file, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def torch_save(value: Any, file: Path) -> None:
    torch.save(value, file)
    synced(file)


def safetensors_save(tensors: dict[str, torch.Tensor], file: Path) -> None:
    save_file(tensors, file)
    synced(file)


class Input:
    """One model, saved in each way on demand. Every such file is in the page cache."""

    def __init__(self, folder: Path, gigabytes: float, is_large: bool) -> None:
        self.folder, self.gigabytes, self.is_large = folder, gigabytes, is_large
        self.out = folder / "out"
        self.out.mkdir(parents=True)

    def if_large(self, target: float) -> float | None:
        return target if self.is_large else None

    def empty_out(self) -> None:
        clear(self.out)
        self.out.mkdir()

    @cached_property
    def model(self) -> nn.Sequential:
        return network(self.gigabytes)

    def saved(self, name: str, save: Callable[[Path], object]) -> Path:
        """It lies in a folder of its own."""
        path = self.folder / name / name
        if not path.parent.exists():
            path.parent.mkdir()
            save(path)
            make_warm(path.parent)
        return path

    def run(self, seed: int = 0, name: str = "run") -> Path:
        return self.saved(f"{name}{seed}", lambda path: shardckpt.save(network(self.gigabytes, seed), path, step=1))

    def safetensors(self, seed: int = 0) -> Path:
        state = lambda: network(self.gigabytes, seed).state_dict()  # noqa: E731
        return self.saved(f"{seed}.safetensors", lambda path: safetensors_save(state(), path))

    def pt(self) -> Path:
        return self.saved("model.pt", lambda path: torch_save(self.model.state_dict(), path))
