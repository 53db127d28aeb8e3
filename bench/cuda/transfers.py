"""Saves and loads on a RAM disk, beside raw writes and fastsafetensors, which verifies nothing."""

import torch

from bench import tools
from bench.cuda import llama
from bench.measure import Settings, Timings, clear, interleaved, table, target
from bench.states import flat_tensors, size_of


def main(settings: Settings) -> None:
    assert settings.size
    state, filled = (llama.training_state(settings.device, settings.size) for _ in range(2))
    raw, ours, *peers = everyone = tools.installed(tools.RawRamWrites, tools.Shardckpt, tools.Fastsafetensors)
    size, folder, timings = size_of(state), settings.folder / "checkpoint", Timings()

    def load(tool: tools.Tool) -> None:
        for tensor in flat_tensors(filled).values():
            tensor.zero_()
        timings.time((tool.name, "load"), tool.load, filled, folder)
        assert all(map(torch.equal, flat_tensors(filled).values(), flat_tensors(state).values())), tool.name

    for tool in interleaved((raw, ours), 1 + settings.repeats):
        timings.time((tool.name, "save"), tool.save, state, folder)
        clear(folder)
    # The loads do not alternate, so that the RAM disk holds one copy at a time and each is written once.
    for tool in (ours, *peers):
        tool.save(state, folder)
        for _ in range(1 + settings.repeats):
            load(tool)
        clear(folder)
    for samples in timings.samples.values():
        del samples[0]  # the warm-up

    def speed(tool: tools.Tool, action: str) -> float | None:
        seconds = timings.get((tool.name, action))
        return seconds and size / seconds / 1e9

    rows = [(tool.name, speed(tool, "save"), speed(tool, "load")) for tool in everyone]
    table((f"{size / 1e9:.2f} GB on a RAM disk", "Save, GB/s", "Load, GB/s"), rows)
    for peer in peers:
        ratio = timings[peer.name, "load"] / timings[ours.name, "load"]
        target("verified load's speed / fastsafetensors'", ratio, at_least=0.7)
    if not peers:
        print("- verified load's speed / fastsafetensors': not measured, since fastsafetensors is not installed")
    target("save's speed / raw writes'", timings[raw.name, "save"] / timings[ours.name, "save"], at_least=0.65)
