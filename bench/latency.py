"""Four ranks and an S3 server that answers each request 20 ms late, beside DCP through fsspec."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any
from urllib.request import Request, urlopen

import botocore.session
import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from botocore.config import Config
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
_BINARY = {"Content-Type": "application/octet-stream"}
TOOLS, LAYOUTS = ("shardckpt", "DCP"), ("DDP", "FSDP2")


def state_of(layout: str, size: float) -> State:
    torch.manual_seed(0)
    model = Gpt2(12, size)
    if layout == "FSDP2":
        return with_adamw(fully_shard(model))
    state = with_adamw(model)
    return {**state, "model": torch.nn.parallel.DistributedDataParallel(model)}


def for_dcp(state: State) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(state["model"], state["optimizer"]), strict=True))


def _save(tool: str, state: State, url: str, step: int) -> None:
    if tool == "shardckpt":
        shardckpt.save(state, url, step=step, keep=1, reuse=False)
        return shardckpt.wait()
    dcp.save(for_dcp(state), storage_writer=FsspecWriter(f"{url}/{step}", thread_count=4))
    if step and dist.get_rank() == 0:
        fsspec.filesystem("s3").rm(f"{url}/{step - 1}", recursive=True)


def _put_plainly(state: State, url: str) -> None:
    """The server's limit: each rank sends its quarter of as many bytes, with no hash, no commit and no pruning."""
    size = 3 * sum(parameter.nbytes for parameter in state["model"].parameters()) // RANKS
    client, (bucket, _, key) = _client(), url.removeprefix("s3://").partition("/")

    def put(number: int) -> None:
        place = {"Bucket": bucket, "Key": f"{key}/{dist.get_rank()}-{number}"}
        body = memoryview(_noise(size // 2))
        urlopen(Request(client.generate_presigned_url("put_object", place), body, _BINARY, method="PUT")).close()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(put, range(2)))


_noise = cache(os.urandom)
_client = cache(lambda: botocore.session.get_session().create_client("s3", config=Config(signature_version="s3v4")))


def _load(tool: str, state: State, url: str, step: int) -> None:
    if tool == "shardckpt":
        shardckpt.resume(state, url)
    else:
        fsspec.filesystem("s3").invalidate_cache()
        dcp.load(for_dcp(state), storage_reader=FsspecReader(f"{url}/{step}"))


def _ranks(layout: str, settings: Settings, url: str) -> Timings:
    state, timings, steps = state_of(layout, settings.size or USUAL_GB), Timings(), dict.fromkeys(TOOLS, 0)
    for tool in TOOLS:
        _save(tool, state, f"{url}/{tool}", 0)  # for the next to prune
    for tool in interleaved(TOOLS, settings.repeats):
        steps[tool] += 1
        timings.time((tool, "save"), _save, tool, state, f"{url}/{tool}", steps[tool])
        os.sync()
        timings.time((tool, "load"), _load, tool, state, f"{url}/{tool}", steps[tool])
    _put_plainly(state, f"{url}/plain")
    for _ in range(settings.repeats):
        timings.time("plain", _put_plainly, state, f"{url}/plain")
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
    rows += [(each, "plain PUTs", found[each]["plain"], None) for each in LAYOUTS]
    table(("", "", "Save and prune, s", "Load, s"), rows)
    for layout, timings in found.items():
        for action in ("save", "load"):
            target(f"DCP's {layout} {action} / ours", timings["DCP", action] / timings["shardckpt", action], at_least=2)
