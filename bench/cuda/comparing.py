"""What a replica pays to be compared with the others: the digests of all its tensors."""

import torch

from bench.cuda import llama
from bench.measure import Settings, Timings, table
from bench.states import flat_tensors, size_of
from shardckpt.host.workspace import Workspace
from shardckpt.shards.writing.digests import TensorDigests
from shardckpt.state.tensors.kinds import TensorKinds


def main(settings: Settings) -> None:
    assert settings.size
    state, timings, workspace = llama.training_state(settings.device, settings.size), Timings(), Workspace()
    tensors = list(flat_tensors(state).values())
    held = [TensorKinds(()).hold(tensor, ()) for tensor in tensors]
    calls = {"digests": lambda: TensorDigests(workspace).of(held, ()), "one sum": lambda: list(map(torch.sum, tensors))}
    for name, call in calls.items():
        call()
        for _ in range(settings.repeats):
            timings.time(name, call)
    size = size_of(state) / 1e9
    rows = [(name, timings[name] * 1e3, size / timings[name]) for name in calls]
    table((f"Comparing a replica of {size:.2f} GB", "ms", "GB/s"), rows)
