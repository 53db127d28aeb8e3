"""Durable saves and in-place loads of GPT-2 + AdamW, interleaved with every peer."""

from pathlib import Path

import torch

from bench import tools
from bench.hashed_reads import hashed_reads
from bench.measure import (
    Settings,
    Timings,
    clear,
    extra_memory,
    in_fresh_processes,
    interleaved,
    make_cold,
    make_warm,
    table,
    target,
)
from bench.states import flat_tensors, size_of, training_state

PEERS = (tools.Safetensors, tools.Fastsafetensors, tools.Dcp, tools.TorchSave, tools.TorchCheckpointing, tools.Moonclip)
COLUMNS = {"save": "Durable save", "cold": "Cold load", "warm": "Warm load"}


def _memory(kind: type[tools.Tool], action: str, settings: Settings) -> float:
    state = training_state(settings.device, size=settings.size)
    return extra_memory(getattr(kind(), action), state, settings.folder / "memory")


def main(settings: Settings) -> None:
    state, filled = (training_state(settings.device, size=settings.size) for _ in range(2))
    timings = Timings()
    everyone = tools.installed(tools.RawWrites, tools.Shardckpt, tools.ShardckptLoad, *PEERS)
    raw, ours, checking, *peers = everyone
    folder = settings.folder / "checkpoint"
    for tool in interleaved(everyone, settings.repeats):
        if tool.only_loads:
            tool.save(state, folder)
        else:
            timings.time((tool.name, "save"), tool.save, state, folder)
        if isinstance(tool, tools.RawWrites):
            timings.time((tool.name, "cold"), tool.read, folder)
        # Cold comes second, so that every tool finds free memory that was just in use. A virtual machine's is quicker.
        loads = {} if tool is raw else {"warm": make_warm, "cold": make_cold}
        for cache, prepare in loads.items():
            for tensor in flat_tensors(filled).values():
                tensor.zero_()
            prepare(folder)
            timings.time((tool.name, cache), tool.load, filled, folder)
            assert all(map(torch.equal, flat_tensors(filled).values(), flat_tensors(state).values())), tool.name
        if tool is ours:
            timings.time("hashed reads", hashed_reads(folder))
        clear(folder)
    rows, memory = [], {}
    for tool in everyone:
        if tool.only_loads:
            tool.save(state, settings.folder / "memory")
        actions = () if tool is raw else ("load",) if tool.only_loads else ("save", "load")
        memory[tool] = {action: in_fresh_processes(0, _memory, type(tool), action, settings)[0] for action in actions}
        clear(settings.folder / "memory")
        save, cold, warm = (timings.get((tool.name, column)) for column in COLUMNS)
        cpu = timings.get(((tool.name, "save"), "cpu"))
        rows.append((tool.name, save, cpu, cold, warm, memory[tool].get("save"), memory[tool].get("load")))
    heading = (f"{size_of(state) / 1e9:.2f} GB", "Save, s", "Its CPU, s", "Cold load, s", "Warm load, s")
    table((*heading, "Save, extra MiB", "Load, extra MiB"), rows)
    best_save = min(timings[peer.name, "save"] for peer in peers if not peer.only_loads)
    best_cold = min(timings[peer.name, "cold"] for peer in peers)
    raw_cold = timings[raw.name, "cold"]
    target("save / best peer's", timings[ours.name, "save"] / best_save, at_most=1)
    target("save / raw writes", timings[ours.name, "save"] / timings[raw.name, "save"], at_most=1.1)
    target("save's CPU / DCP's", timings[(ours.name, "save"), "cpu"] / timings[("DCP", "save"), "cpu"], at_most=1 / 3)
    target("best peer's cold load / our resume", best_cold / timings[ours.name, "cold"], at_least=2)
    target("best peer's cold load / our load", best_cold / timings[checking.name, "cold"], at_least=1.2)
    print(f"- best peer's cold load / raw reads, the most that this disk allows: {best_cold / raw_cold:.3g}")
    target(
        "warm resume / safetensors' warm load",
        timings[ours.name, "warm"] / timings["safetensors", "warm"],
        at_most=1.05,
    )
    least_warm = timings["hashed reads"] / timings["safetensors", "warm"]
    print(f"- plain reads and hashing of the same cached bytes / safetensors' warm load: {least_warm:.3g}")
    target(
        "extra memory of a save or a load, MiB", max(*memory[ours].values(), *memory[checking].values()), at_most=320
    )
    if settings.chart:
        _draw([tool.name for tool in everyone], timings, settings.chart)


def _draw(names: list[str], timings: Timings, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.6), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, 3, sharey=True), COLUMNS.items(), strict=True):
        seconds = [timings.get((name, column)) or 0 for name in reversed(names)]
        bars = axes.barh(
            names[::-1], seconds, color=["#1f6feb" if n.startswith("shardckpt") else "#afb8c1" for n in names[::-1]]
        )
        axes.bar_label(bars, [f"{value:.2f}" if value else "" for value in seconds], padding=3)
        axes.set(title=f"{title}, seconds", xticks=[], xlim=(0, max(seconds) * 1.2))
        axes.tick_params(left=False)
        axes.spines[:].set_visible(False)
    figure.savefig(file, dpi=150)
