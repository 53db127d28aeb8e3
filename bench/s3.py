"""To and from a SeaweedFS server on 127.0.0.1, beside DCP through fsspec."""

import os

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

import shardckpt
from bench.measure import Settings, Timings, extra_memory, in_fresh_processes, interleaved, table, target
from bench.states import State, flat_tensors, training_state
from tests.support.s3_server import S3Server

TOOLS, ACTIONS = ("shardckpt", "DCP"), ("save", "load")


def _act(tool: str, action: str, state: State, url: str) -> None:
    if tool == "shardckpt":
        getattr(shardckpt, action)(state, url)
    elif action == "save":
        dcp.save(flat_tensors(state), storage_writer=FsspecWriter(url, thread_count=4))
    else:
        dcp.load(flat_tensors(state), storage_reader=FsspecReader(url))


def _memory(tool: str, action: str, device: str) -> float:
    import s3fs  # noqa: F401

    return extra_memory(_act, tool, action, training_state(device), f"s3://bucket/memory-{tool}")


def main(settings: Settings) -> None:
    server, state, timings = S3Server(settings.folder), training_state(settings.device), Timings()
    os.environ.update(server.environment)
    server.start()
    try:
        _act(TOOLS[0], "save", state, "s3://bucket/warm-up")  # the server allocates its volumes
        for number, tool in enumerate(interleaved(TOOLS, settings.repeats)):
            for action in ACTIONS:
                timings.time((tool, action), _act, tool, action, state, f"s3://bucket/{number}")
                os.sync()
        memory = {(t, a): in_fresh_processes(0, _memory, t, a, settings.device)[0] for t in TOOLS for a in ACTIONS}
    finally:
        server.stop()
    rows = [(tool, *(timings[tool, a] for a in ACTIONS), *(memory[tool, a] for a in ACTIONS)) for tool in TOOLS]
    table(("", "Save, s", "Load, s", "Save, extra MiB", "Load, extra MiB"), rows)
    for action in ACTIONS:
        target(f"{action} / DCP's", timings["shardckpt", action] / timings["DCP", action], at_most=1)
