"""How long a repeated background save of many small tensors blocks, beside the least that any snapshot must do."""

import torch
from torch import nn

import shardckpt
from bench.measure import Settings, Timings, clear, interleaved, table, target
from bench.states import flat_tensors
from shardckpt import save_async  # here, so that the first call is not timed with its imports

LAYERS = 1000


def main(settings: Settings) -> None:
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(LAYERS))).to(settings.device)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    state, timings, folder = {"model": model, "optimizer": optimizer}, Timings(), settings.folder / "run"
    tensors = list(flat_tensors(state).values())
    copies = [torch.zeros_like(tensor) for tensor in tensors]

    def least() -> None:
        model.state_dict()
        optimizer.state_dict()
        torch._foreach_copy_(copies, tensors)

    calls = {"state_dict() and _foreach_copy_": least, "save_async": lambda: save_async(state, folder)}
    timings.time("first save_async", calls["save_async"]).result()
    for name in interleaved(calls, 3 * settings.repeats):
        optimizer.step()
        timings.time(name, calls[name])
        shardckpt.wait()
        clear(folder)
    floor, ours = (timings[name] for name in calls)
    rows = [(name, timings[name] * 1e3) for name in (*calls, "first save_async")]
    table((f"{len(tensors):,} tensors", "Blocked, ms"), rows)
    target("repeated save_async / state_dict() and _foreach_copy_", ours / floor, at_most=2)
