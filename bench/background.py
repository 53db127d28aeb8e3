"""How long a background save blocks, and how much longer training takes because of it."""

import statistics

import torch

from bench import tools
from bench.measure import Settings, Timings, clear, interleaved, table, target
from bench.states import State, flat_tensors, take_step, training_state

STEPS = 10  # enough to outlast the slowest tool's save


def _train(state: State, tool: tools.Tool | None, settings: Settings, timings: Timings) -> None:
    folder = settings.folder / "checkpoint"
    wait = timings.time_on_host((tool.name, "blocked"), tool.start, state, folder) if tool else None
    for _ in range(STEPS):
        take_step(state)
    if wait:
        wait()


def main(settings: Settings) -> None:
    state, timings = training_state(settings.device, size=settings.size), Timings()
    kinds = (tools.Shardckpt, tools.ShardckptOverlap, tools.Dcp, tools.TorchCheckpointing, tools.Moonclip)
    ours, overlap, *peers = everyone = tools.installed(*kinds)
    tensors = list(flat_tensors(state).values())
    copies = [torch.zeros(t.shape, dtype=t.dtype, pin_memory=t.is_cuda) for t in tensors]

    def plain_copy() -> None:
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)

    take_step(state)
    for tool in everyone:  # lets each allocate what it keeps between saves
        tool.start(state, settings.folder / "checkpoint")()
        clear(settings.folder / "checkpoint")
    for each in interleaved([None, *everyone], settings.repeats):
        timings.time("copy", plain_copy)
        timings.time(each and each.name, _train, state, each, settings, timings)
        clear(settings.folder / "checkpoint")
    blocked = {tool.name: timings[tool.name, "blocked"] for tool in everyone}
    lost = {name: timings[name] - timings[None] for name in blocked}
    rows = [(name, blocked[name], lost[name]) for name in blocked]
    table(("", "Blocked, s", "Training time lost, s"), [("one plain copy", timings["copy"], None), *rows])
    print(f"{STEPS} steps alone take {timings[None]:.2f} ± {statistics.pstdev(timings.samples[None]):.2f} s.")
    target("blocked / one plain copy", blocked[ours.name] / timings["copy"], at_most=1.15)
    target("blocked / best peer's", blocked[ours.name] / min(blocked[peer.name] for peer in peers), at_most=1)
    target("blocked with overlap / DCP's", blocked[overlap.name] / blocked["DCP"], at_most=0.1)
    for tool in (ours, overlap):
        target(f"time lost ({tool.name}) / DCP's", lost[tool.name] / lost["DCP"], at_most=0.5)
    for tool in everyone:
        tool.close()
