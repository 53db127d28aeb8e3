"""Four ranks and an S3 server that answers each request 20 ms late, beside DCP through fsspec."""

import multiprocessing
import os
import time
from typing import Any

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import shardckpt
from bench.buckets import running
from bench.measure import Settings, Timings, in_fresh_processes, interleaved, table, target
from bench.states import Gpt2, State, with_adamw
from tests.support.proxy import Proxy
from tests.support.s3_server import S3Server

RANKS, DELAY_SECONDS, USUAL_GB = 4, 0.02, 0.4
TOOLS, LAYOUTS = ("shardckpt", "DCP"), ("DDP", "FSDP2")


def _state(layout: str, size: float) -> State:
    torch.manual_seed(0)
    model = Gpt2(12, size)
    if layout == "FSDP2":
        return with_adamw(fully_shard(model))
    state = with_adamw(model)
    return {**state, "model": torch.nn.parallel.DistributedDataParallel(model)}


def _for_dcp(state: State) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(state["model"], state["optimizer"]), strict=True))


def _save(tool: str, state: State, url: str, step: int) -> None:
    if tool == "shardckpt":
        shardckpt.save(state, url, step=step, keep=1, reuse=False)
        return shardckpt.wait()
    dcp.save(_for_dcp(state), storage_writer=FsspecWriter(f"{url}/{step}", thread_count=4))
    if step and dist.get_rank() == 0:
        fsspec.filesystem("s3").rm(f"{url}/{step - 1}", recursive=True)


def _load(tool: str, state: State, url: str, step: int) -> None:
    if tool == "shardckpt":
        shardckpt.resume(state, url)
    else:
        fsspec.filesystem("s3").invalidate_cache()
        dcp.load(_for_dcp(state), storage_reader=FsspecReader(f"{url}/{step}"))


def _ranks(layout: str, settings: Settings, url: str) -> Timings:
    state, timings, steps = _state(layout, settings.size or USUAL_GB), Timings(), dict.fromkeys(TOOLS, 0)
    for tool in TOOLS:
        _save(tool, state, f"{url}/{tool}", 0)  # for the next to prune
    for tool in interleaved(TOOLS, settings.repeats):
        steps[tool] += 1
        timings.time((tool, "save"), _save, tool, state, f"{url}/{tool}", steps[tool])
        os.sync()
        timings.time((tool, "load"), _load, tool, state, f"{url}/{tool}", steps[tool])
    return timings


def main(settings: Settings) -> None:
    server = S3Server(settings.folder)
    with running(server), Proxy(server.port) as proxy:
        proxy.interfere = lambda *_: time.sleep(DELAY_SECONDS)
        os.environ.update(server.environment_for(proxy.server_port))
        (serving := multiprocessing.get_context("fork").Process(target=proxy.serve_forever)).start()
        try:
            found = {
                each: in_fresh_processes(RANKS, _ranks, each, settings, f"{server.url}/{each}")[0] for each in LAYOUTS
            }
        finally:
            serving.kill()
    rows = [(each, tool, found[each][tool, "save"], found[each][tool, "load"]) for each in LAYOUTS for tool in TOOLS]
    table(("", "", "Save and prune, s", "Load, s"), rows)
    for layout, timings in found.items():
        for action in ("save", "load"):
            target(f"DCP's {layout} {action} / ours", timings["DCP", action] / timings["shardckpt", action], at_least=2)
