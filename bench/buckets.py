"""To and from a bucket's emulator on 127.0.0.1, beside DCP through fsspec."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import fsspec
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

import shardckpt
from bench.measure import Settings, Timings, extra_memory, in_fresh_processes, interleaved, table, target
from bench.states import State, flat_tensors, training_state
from tests.support.offline import go_offline
from tests.support.servers import Server

TOOLS, ACTIONS = ("shardckpt", "DCP"), ("save", "load")
MOST_EXTRA_MIB = 512  # whatever the size of the state


def _act(tool: str, action: str, state: State, url: str) -> None:
    if tool == "shardckpt":
        shardckpt.save(state, url, step=1) if action == "save" else shardckpt.resume(state, url)
    elif action == "save":
        dcp.save(flat_tensors(state), storage_writer=FsspecWriter(url, thread_count=4))
    else:
        dcp.load(flat_tensors(state), storage_reader=FsspecReader(url))


def _memory(tool: str, action: str, settings: Settings, url: str) -> float:
    fsspec.get_filesystem_class(url.partition(":")[0])  # its import is no part of the figure
    return extra_memory(_act, tool, action, training_state(settings.device, size=settings.size), f"{url}/{tool}")


@contextmanager
def running(server: Server) -> Iterator[None]:
    go_offline()
    os.environ.update(server.environment)
    server.start()
    try:
        yield
    finally:
        server.stop()


def compare(server: Server, settings: Settings) -> None:
    state, timings, url = training_state(settings.device, size=settings.size), Timings(), server.url
    with running(server):
        _act(TOOLS[0], "save", state, f"{url}/warm-up")  # the server allocates its volumes
        for number, tool in enumerate(interleaved(TOOLS, settings.repeats)):
            for action in ACTIONS:
                timings.time((tool, action), _act, tool, action, state, f"{url}/{number}")
                os.sync()
        memory = {(t, a): in_fresh_processes(0, _memory, t, a, settings, url)[0] for t in TOOLS for a in ACTIONS}
    rows = [(tool, *(timings[tool, a] for a in ACTIONS), *(memory[tool, a] for a in ACTIONS)) for tool in TOOLS]
    table(("", "Save, s", "Load, s", "Save, extra MiB", "Load, extra MiB"), rows)
    for action in ACTIONS:
        target(f"{action} / DCP's", timings["shardckpt", action] / timings["DCP", action], at_most=1)
        target(f"{action}'s extra MiB", memory["shardckpt", action], at_most=MOST_EXTRA_MIB)
