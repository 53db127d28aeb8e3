"""Two ranks of real DeepSpeed and FSDP2 on gloo, resumed on two and on three."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import shardckpt
from bench.measure import (
    Settings,
    Timings,
    clear,
    extra_memory,
    in_fresh_processes,
    interleaved,
    make_cold,
    make_durable,
    table,
    target,
)
from bench.states import Gpt2

KINDS = {"ZeRO-2": 2, "ZeRO-3": 3, "FSDP2": None}
Action = Callable[[Path], object]


def _engine(stage: int, size: float | None, universal: bool) -> Any:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    model = Gpt2(size=size)
    zero = {"stage": stage, "reduce_bucket_size": 10_000_000, "allgather_bucket_size": 10_000_000}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
    config["checkpoint"] = {"load_universal": universal}
    deepspeed.utils.set_z3_leaf_modules(model, [torch.nn.TransformerEncoderLayer])
    engine = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters(), fused=True), config=config
    )[0]
    engine.backward(engine(torch.randint(50257, (1, 8))))
    engine.step()
    return engine


def fsdp2(size: float | None) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    model = Gpt2(size=size)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randint(50257, (1, 8))).backward()
    optimizer.step()
    return model, optimizer


def setup(kind: str, size: float | None, universal: bool = False) -> tuple[Any, Action, Action]:
    """Our target, and the framework's own save and load."""
    if stage := KINDS[kind]:
        engine = _engine(stage, size, universal)
        return engine, engine.save_checkpoint, engine.load_checkpoint
    model, optimizer = fsdp2(size)

    def state() -> dict[str, Any]:
        return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True))

    def load(folder: Path) -> None:
        dcp.load(loaded := state(), checkpoint_id=folder)
        set_state_dict(model, optimizer, **loaded)

    return (
        {"model": model, "optimizer": optimizer},
        lambda folder: dcp.save(state(), storage_writer=dcp.FileSystemWriter(folder, thread_count=4)),
        load,
    )


def on_first_rank(action: Action, folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        action(folder)
    dist.barrier()


def _two_ranks(kind: str, settings: Settings) -> tuple[Timings, float]:
    state, their_save, their_load = setup(kind, settings.size)

    def durable_save(folder: Path) -> None:
        their_save(folder)
        on_first_rank(make_durable, folder)

    tools = {
        "ours": (lambda folder: shardckpt.save(state, folder, step=1), lambda folder: shardckpt.resume(state, folder)),
        "theirs": (durable_save, their_load),
    }
    memory = max(extra_memory(action, settings.folder / "ours") for action in tools["ours"])
    timings = Timings()
    for name in interleaved(tools, settings.repeats):
        on_first_rank(clear, folder := settings.folder / name)
        timings.time((name, "save"), tools[name][0], folder)
        on_first_rank(make_cold, folder)
        timings.time((name, "load"), tools[name][1], folder)
    return timings, memory


def _bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def _three_ranks(kind: str, settings: Settings) -> tuple[Timings, float]:
    from shardckpt.format.trees import tensors_in
    from shardckpt.frameworks.built_in import built_in
    from shardckpt.state.capture import Capture
    from shardckpt.state.target import Target

    state, _, their_load = setup(kind, settings.size, universal=True)
    held = {id(tensor): tensor for _, tensor in tensors_in(Capture(Target(state, built_in())).tree)}
    needed = sum(part.nbytes for tensor in held.values() for _, part in tensor.parts)
    timings, read = Timings(), 0
    for name in interleaved(("ours", "theirs"), settings.repeats):
        on_first_rank(make_cold, folder := settings.folder / name)
        before = _bytes_read()
        timings.time(name, (lambda at: shardckpt.resume(state, at)) if name == "ours" else their_load, folder)
        read = _bytes_read() - before if name == "ours" else read
    return timings, read / needed


def _command(*arguments: object, output: Path) -> None:
    environment = {**os.environ, "DS_ACCELERATOR": "cpu"}
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, env=environment)
    make_durable(output)


def _offline_tools(settings: Settings) -> Timings:
    """Whole commands, start-up included, on a cold folder."""
    timings, source, out = Timings(), settings.folder / "theirs", settings.folder / "fp32"
    commands = {
        "zero_to_fp32.py": (source / "zero_to_fp32.py", source, out, "--safe_serialization"),
        "convert": ("-m", "shardckpt", "convert", source, out / "model.safetensors", "--dtype", "fp32"),
    }
    for name in interleaved(commands, min(settings.repeats, 3)):
        make_cold(source)
        timings.time(name, _command, *commands[name], output=out)
        clear(out)
    make_cold(source)
    folders = ("--input_folder", source / "global_step1", "--output_folder", source / "universal")
    script = ("-m", "deepspeed.checkpoint.ds_to_universal", *folders, "--inject_missing_state")
    timings.time("universal", _command, *script, output=source / "universal")
    return timings


def main(settings: Settings) -> None:
    rows = []
    for kind, stage in KINDS.items():
        two, three, offline = in_fresh_processes(2, _two_ranks, kind, settings), [], Timings()
        if stage:
            offline = _offline_tools(settings)
        three = in_fresh_processes(3, _three_ranks, kind, settings)
        same, other = two[0][0], three[0][0]
        resharding = {"ours": other["ours"], "theirs": other["theirs"] + (offline.get("universal") or 0)}
        fp32 = {"ours": offline.get("convert"), "theirs": offline.get("zero_to_fp32.py")}
        for name, label in (("ours", "shardckpt"), ("theirs", "DeepSpeed" if stage else "DCP")):
            rows.append((kind, label, same[name, "save"], same[name, "load"], resharding[name], fp32[name]))
            clear(settings.folder / name)
        for action in ("save", "load"):
            target(f"{kind}: {action} / the framework's", same["ours", action] / same["theirs", action], at_most=1)
        if stage:
            target(f"{kind}: ds_to_universal + load / ours", resharding["theirs"] / resharding["ours"], at_least=3)
            target(f"{kind}: zero_to_fp32.py / ours", offline["zero_to_fp32.py"] / offline["convert"], at_least=1.5)
        target(f"{kind}: bytes read / needed on 3 ranks", max(ratio for _, ratio in three), at_most=1.2)
        target(f"{kind}: extra MiB a rank", max(memory for _, memory in two), at_most=320)
    table(("", "", "Save, s", "Cold load, s", "2 to 3 ranks, s", "To fp32 weights, s"), rows)
