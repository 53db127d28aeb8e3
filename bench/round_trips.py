"""What the first of 1,024 ranks waits for in a save of 15,000 files. A part of suite `scale`.

The first rank's real code commits and prunes, on storage that answers each call 20 ms late. The files are empty.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from bench.measure import table, target
from shardckpt.host.workspace import Workspace
from shardckpt.ranks.store_team import StoreTeam
from shardckpt.ranks.team import Team
from shardckpt.run.retention import Retention
from shardckpt.saving.commit.coordinator import Coordinator
from shardckpt.saving.commit.history import RunHistory
from shardckpt.saving.commit.messages import Write, Written
from shardckpt.saving.draft import ManifestFacts
from shardckpt.saving.options import WriteOptions
from shardckpt.saving.places import Places
from shardckpt.storage.local import LocalStorage
from shardckpt.storage.location import Location
from tests.support.memory_bucket import MemoryBucket

RANKS, FILES, DELAY_SECONDS, LATE_SECONDS = 1024, 15_000, 0.02, 12


class Latency:
    def __init__(self) -> None:
        self.is_on, self.spans = False, list[tuple[float, float]]()

    def wait(self, *_: object) -> None:
        if self.is_on:
            start = time.monotonic()
            time.sleep(DELAY_SECONDS)
            self.spans.append((start, time.monotonic()))

    def longest_chain(self, until: float) -> int:
        count, last = 0, 0.0
        for start, end in sorted(self.spans, key=lambda span: span[1]):
            if last <= start < until:
                count, last = count + 1, end
        return count


def _mount(folder: Path, latency: Latency) -> Location:
    def delayed(call: Callable[..., Any], *arguments: Any) -> Any:
        latency.wait()
        return call(*arguments)

    storage = LocalStorage()
    for name in (
        "names",
        "is_link",
        "stat",
        "open",
        "make_folder",
        "write",
        "sync",
        "remove",
        "remove_folder",
        "space",
    ):
        setattr(storage, name, partial(delayed, getattr(storage, name)))
    return Location(storage, str(folder / "delayed"))


def _bucket(_: Path, latency: Latency) -> Location:
    (bucket := MemoryBucket()).before = latency.wait
    return bucket / "run"


def _reports(folder: Location) -> list[Any]:
    shards = [f"{os.urandom(16).hex()}.safetensors" for _ in range(FILES - RANKS)]
    indexes = [f"{os.urandom(16).hex()}.index" for _ in range(RANKS)]
    for name in (*shards, *indexes):
        (folder / name).touch()
    by_rank = (tuple((name, 0, False) for name in shards[rank::RANKS]) for rank in range(RANKS))
    return [Written(own, ((index, 0),), (0,), ()) for own, index in zip(by_rank, indexes, strict=True)]


def _save(run: Location, latency: Latency) -> tuple[int, float, float]:
    """Of a save that prunes: its longest chain, the seconds that it holds training, and those until all is gone."""
    history, options = RunHistory(is_lasting=True), WriteOptions(Places(run), retention=Retention(keep=2))
    for step in (1, 2, 3):
        coordinator = Coordinator(Team(), step, options, Workspace(), history)
        latency.is_on, start = step == 3, time.monotonic()
        order = coordinator.begin([0] * RANKS)
        latency.is_on, held = False, time.monotonic() - start
        assert isinstance(order, Write)
        reports = _reports(options.places.located(order.folder))

        latency.is_on, start = step == 3, time.monotonic()
        coordinator.commit(ManifestFacts(step, None, False, False, (), b"").manifest, reports)
        coordinator.close()
        end = time.monotonic()
        history.wait_for_tidying()
    assert len(run.names()) == 2
    return latency.longest_chain(end), held + end - start, held + time.monotonic() - start


class _CountingStore:
    def __init__(self, store: Any, rank: int, sent: list[tuple[int, float]]) -> None:
        self._store, self._rank, self._sent = store, rank, sent

    def __getattr__(self, name: str) -> Any:
        def send(*arguments: Any) -> Any:
            self._sent.append((self._rank, time.monotonic()))
            return getattr(self._store, name)(*arguments)

        return send


def _messages() -> tuple[int, float]:
    """Ranks as threads, in two exchanges: the first's messages once all are there, and the highest rate before."""
    store, ranks, sent = dist.HashStore(), list(range(RANKS)), list[tuple[int, float]]()
    teams = [StoreTeam(_CountingStore(store, rank, sent), ranks, rank, "save", 600) for rank in ranks]

    def call(team: StoreTeam) -> None:
        with team:
            team.exchange(None, len), team.exchange(None, len)

    threads = [threading.Thread(target=call, args=(team,)) for team in teams]
    for thread in threads[:-1]:
        thread.start()
    time.sleep(LATE_SECONDS)
    arrival = time.monotonic()
    threads[-1].start()
    for thread in threads:
        thread.join()
    waiting = Counter(rank for rank, moment in sent if arrival - 8 < moment < arrival)
    return sum(rank == 0 and moment > arrival for rank, moment in sent), max(waiting.values()) / 8


def report(folder: Path) -> None:
    rows = []
    for name, make in (("a bucket", _bucket), ("a mount", _mount)):
        rows.append((name, *_save(make(folder, latency := Latency()), latency)))
    table(("15,000 files, 20 ms a call", "Calls in a row", "Training is held, s", "Pruning has ended after, s"), rows)
    target("commit and pruning hold training, s", max(row[2] for row in rows), at_most=3)
    first, rate = _messages()
    print(f"- the first of {RANKS:,} ranks sends the store {first} messages once all are there")
    target("messages a second of a waiting rank", rate, at_most=5)
