"""An epoch of shardckpt.DataLoader beside one of torch's, on datasets so cheap that only the loader's time counts."""

import random
from importlib.util import find_spec
from typing import Any

import torch
from torch.utils import data

import shardckpt
from bench.measure import Settings, Timings, interleaved, table, target

SAMPLES = 50_000
LOADERS = {"shardckpt": shardckpt.DataLoader, "torch": data.DataLoader}


class Augmenting(data.Dataset):
    def __len__(self) -> int:
        return SAMPLES // 10

    def __getitem__(self, index: int) -> torch.Tensor:
        image = torch.rand(3, 32, 32)
        return image.flip(2) if random.random() < 0.5 else image


def _datasets() -> dict[str, tuple[Any, dict[str, int]]]:
    tensors = data.TensorDataset(torch.randn(SAMPLES, 16), torch.randn(SAMPLES))
    found: dict[str, tuple[Any, dict[str, int]]] = {
        "numbers, batches of 8": (range(SAMPLES), {"batch_size": 8}),
        "tensors, batches of 1": (data.Subset(tensors, range(SAMPLES // 10)), {"batch_size": 1}),
        "tensors, batches of 32": (tensors, {"batch_size": 32}),
        "tensors, 2 workers": (tensors, {"batch_size": 128, "num_workers": 2}),
        "random images, batches of 32": (Augmenting(), {"batch_size": 32}),
    }
    if find_spec("datasets"):
        import datasets

        rows = datasets.Dataset.from_dict({"tokens": torch.randint(1000, (SAMPLES // 5, 32)).tolist()})
        found["Hugging Face, batches of 32"] = rows.with_format("torch"), {"batch_size": 32}
    return found


def _epoch(loader: Any) -> None:
    for _ in loader:
        pass


def main(settings: Settings) -> None:
    timings, datasets = Timings(), _datasets()
    for name, (dataset, options) in datasets.items():
        for kind in interleaved(LOADERS, settings.repeats):
            timings.time((name, kind), _epoch, LOADERS[kind](dataset, shuffle=True, **options))
    ratios = {name: timings[name, "shardckpt"] / timings[name, "torch"] for name in datasets}
    rows = [(name, *(timings[name, kind] for kind in LOADERS), ratios[name]) for name in datasets]
    table(("One epoch", "shardckpt, s", "torch, s", "Ratio"), rows)
    target("the worst ratio", max(ratios.values()), at_most=1.3)

    timings.time("first", lambda: next(iter(shardckpt.DataLoader(range(10**9), 32, shuffle=True))))
    print(f"- the first shuffled batch of 10^9 samples takes {timings['first'] * 1000:.1f} ms")
