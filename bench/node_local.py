"""Three ranks as three machines, each with a folder on a RAM disk, beside a shared folder, gloo and an S3 server."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

import shardckpt
from bench.buckets import running
from bench.latency import for_dcp, state_of
from bench.measure import MIB, Settings, Timings, extra_memory, in_fresh_processes, interleaved, table, target
from bench.states import State
from shardckpt.api.session import current_session
from shardckpt.api.teams import team_for
from shardckpt.format.digests import digest
from shardckpt.format.index import ShardRecord
from shardckpt.host.buffers import SHARD_BYTES, Buffer
from shardckpt.host.workers import run_parallel
from shardckpt.host.workspace import Workspace
from shardckpt.nodes.places import SpreadPlaces
from shardckpt.nodes.spread import locate_run
from shardckpt.shards.writing.folder_store import FolderStore
from shardckpt.shards.writing.sources import EncodedShard
from tests.support.s3_server import S3Server

MACHINES, USUAL_GB, SHARDS = 3, 1.0, 6
_HEADER_BYTES, _CHUNK_BYTES = 4096, 4 * MIB


def _wipe(folder: Path) -> None:
    dist.barrier()
    shutil.rmtree(folder, ignore_errors=True)
    dist.barrier()


def _saves(state: State, ram: Path, repeats: int, timings: Timings) -> dict[str, float]:
    own = ram / f"saves-{dist.get_rank()}"
    places: dict[str, Any] = {
        "a shared folder": ram / "shared",
        "one copy": shardckpt.NodeLocal(own, copies=1),
        "two copies": shardckpt.NodeLocal(own),
    }
    memory = {}
    for name, place in places.items():
        shardckpt.release_buffers()
        memory[name] = extra_memory(shardckpt.save, state, place)
        _wipe(getattr(place, "path", place))
    shardckpt.save_async(state, ram / "shared").result()  # for its buffers
    for name in interleaved(places, repeats):
        _wipe(getattr(places[name], "path", places[name]))
        timings.time((name, "save"), shardckpt.save, state, places[name])
        _wipe(getattr(places[name], "path", places[name]))
        dist.barrier()
        timings.time_on_host((name, "blocked"), shardckpt.save_async, state, places[name]).result()
    for folder in (own, ram / "shared"):
        _wipe(folder)
    return memory


def _shard() -> EncodedShard:
    data = Buffer(_HEADER_BYTES + SHARD_BYTES).view
    data[:] = os.urandom(len(data))
    chunks = (data[at : at + _CHUNK_BYTES] for at in range(_HEADER_BYTES, len(data), _CHUNK_BYTES))
    digests = b"".join(map(digest, chunks))
    return EncodedShard(
        ShardRecord(_HEADER_BYTES, digest(data[:_HEADER_BYTES]), SHARD_BYTES, _CHUNK_BYTES, digests), data
    )


def _transfers(ram: Path, repeats: int, timings: Timings) -> None:
    """Each rank sends shards to the next. Ours are checked on arrival, and then dropped, as gloo's are."""
    rank, shard, workspace = dist.get_rank(), _shard(), Workspace()
    outgoing, incoming = (torch.frombuffer(each, dtype=torch.uint8) for each in (shard.data, _shard().data))

    def plainly() -> None:
        for _ in range(SHARDS):
            transfers = dist.irecv(incoming, (rank - 1) % MACHINES), dist.isend(outgoing, (rank + 1) % MACHINES)
            for each in filter(None, transfers):
                each.wait()

    places = SpreadPlaces(locate_run(shardckpt.NodeLocal(ram / f"transfers-{rank}")))
    with ExitStack() as stack:
        stack.enter_context(patch.object(FolderStore, "put"))
        team = stack.enter_context(team_for("transfers", current_session().store_clients, {}))
        stack.enter_context(places.joined(team, workspace))
        (peer,) = places.other_stores(places.dir, (), rank, read_back=False, distrust=False)
        ways = {"gloo": plainly, "ours": lambda: run_parallel([shard] * SHARDS, peer.put, 2)}
        for number, name in zip(count(), interleaved(ways, repeats + 1)):
            timings.time(name if number >= len(ways) else "warm-up", ways[name])


def _resumes(state: State, ram: Path, url: str, repeats: int, timings: Timings) -> None:
    rank = dist.get_rank()
    shardckpt.save(state, shardckpt.NodeLocal(ram / f"machine-{rank}"), step=1)
    shardckpt.save(state, f"{url}/ours", step=1)
    dcp.save(for_dcp(state), storage_writer=FsspecWriter(f"{url}/dcp", thread_count=4))
    _wipe(ram / "machine-1")
    os.sync()
    ways = {
        "one machine lost": lambda: shardckpt.resume(state, shardckpt.NodeLocal(ram / f"machine-{rank}")),
        "and the ranks moved": lambda: shardckpt.resume(state, shardckpt.NodeLocal(ram / f"machine-{(rank + 1) % 3}")),
        "ours from S3": lambda: shardckpt.resume(state, f"{url}/ours"),
        "DCP from S3": lambda: dcp.load(for_dcp(state), storage_reader=FsspecReader(f"{url}/dcp")),
    }
    for name in interleaved(ways, repeats):
        timings.time((name, "resume"), ways[name])


def _ranks(settings: Settings, ram: Path, url: str) -> tuple[Timings, dict[str, float]]:
    state, timings = state_of("FSDP2", settings.size or USUAL_GB), Timings()
    memory = _saves(state, ram, settings.repeats, timings)
    _transfers(ram, settings.repeats, timings)
    _resumes(state, ram, url, settings.repeats, timings)
    return timings, memory


def main(settings: Settings) -> None:
    server = S3Server(settings.folder)
    with running(server), tempfile.TemporaryDirectory(dir=settings.ram_disk) as ram:
        os.environ.update(server.environment)
        found = in_fresh_processes(MACHINES, _ranks, settings, Path(ram), server.url)
    timings = found[0][0]
    blocked = {name: max(each[name, "blocked"] for each, _ in found) for name in found[0][1]}
    memory = {name: max(each[name] for _, each in found) for name in blocked}
    rows = [(name, timings[name, "save"], blocked[name], memory[name]) for name in blocked]
    table(("To", "Save, s", "save_async blocks, s", "Extra MiB a rank"), rows)
    sent = MACHINES * SHARDS * SHARD_BYTES / 1e9
    table(("Between the ranks", "GB/s"), [(name, sent / timings[name]) for name in ("gloo", "ours")])
    resumes = {key[0]: timings[key] for key in timings.samples if key[1:] == ("resume",)}
    table(("", "Resume, s"), resumes.items())
    target("blocked / to a shared folder", blocked["two copies"] / blocked["a shared folder"], at_most=1.05)
    target("extra MiB a rank", memory["two copies"], at_most=320)
    target("the copies' speed / gloo's", timings["gloo"] / timings["ours"], at_least=0.7)
    for name, least in (("ours from S3", 3), ("DCP from S3", 5)):
        target(f"{name} / one machine lost", resumes[name] / resumes["one machine lost"], at_least=least)
