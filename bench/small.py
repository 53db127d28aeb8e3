"""Many small tensors, where Python's time per tensor is all that counts."""

from pathlib import Path

import torch

import shardckpt
from bench.measure import Settings, Timings, clear, interleaved, make_durable, make_warm, table, target

COUNTS = (10_000, 100_000)


def _torch_save(state: dict[str, torch.Tensor], folder: Path) -> None:
    folder.mkdir()
    torch.save(state, folder / "state.pt")
    make_durable(folder)


def _torch_load(state: dict[str, torch.Tensor], folder: Path) -> None:
    for name, tensor in torch.load(folder / "state.pt").items():
        state[name].copy_(tensor)


def main(settings: Settings) -> None:
    timings, folder = Timings(), settings.folder / "checkpoint"
    tools = {"shardckpt": (shardckpt.save, shardckpt.load), "torch": (_torch_save, _torch_load)}
    for count in COUNTS:
        state = {f"layer{at}.weight": torch.randn(16, 16) for at in range(count)}
        for name in interleaved(tools, settings.repeats):
            timings.time((name, count, "save"), tools[name][0], state, folder)
            make_warm(folder)
            timings.time((name, count, "load"), tools[name][1], state, folder)
            clear(folder)
    keys = [(count, action) for count in COUNTS for action in ("save", "load")]
    heading = ("1 KiB tensors", *(f"{action} {count:,}, s" for count, action in keys))
    table(heading, [(name, *(timings[(name, *key)] for key in keys)) for name in tools])
    for action in ("save", "load"):
        few, many = (timings["shardckpt", count, action] for count in COUNTS)
        target(f"{action} / torch's", many / timings["torch", COUNTS[1], action], at_most=1)
        print(f"- {action} of 10 times as many takes {many / few:.1f} times as long")
