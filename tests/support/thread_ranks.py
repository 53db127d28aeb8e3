"""Ranks as threads that share a test disk and a store, so that any one operation of one rank can be made to fail."""

import threading
import time
from itertools import count
from types import SimpleNamespace

import torch.distributed as dist

from shardckpt.api.session import Session
from shardckpt.ranks.store_team import StoreTeam
from support.disk import Killed

_current = threading.local()


def install(monkeypatch):
    """Gives each rank's thread its own session and team, and a clock that moves only while all ranks wait."""
    monkeypatch.setattr("shardckpt.api.save.current_session", lambda: _current.rank.session)
    monkeypatch.setattr("shardckpt.api.save.team_for", lambda call, *_: _current.rank.team(call))
    clock = SimpleNamespace(monotonic=lambda: _current.rank.job.now, sleep=lambda _: _current.rank.pause())
    for module in ("ranks.store_team", "saving.commit.transaction"):
        monkeypatch.setattr(f"shardckpt.{module}.time", clock)
        monkeypatch.setattr(f"shardckpt.{module}.pause", clock.sleep)


class Rank:
    """It is also the store as this rank sees it."""

    def __init__(self, job, number):
        self.job, self.number, self.session = job, number, Session()
        self.operations, self.fault = [], lambda: None
        self.is_killed = self.has_left = False
        self.idle_polls = 0

    def team(self, call):
        return StoreTeam(self, list(range(len(self.job.ranks))), self.number, call, timeout=60)

    def pause(self):
        self.idle_polls += 1
        if all(rank.has_left or rank.idle_polls > 3 for rank in self.job.ranks):
            self.job.now += 3
        time.sleep(0.0002)

    def fail(self, at, error, for_good):
        numbers = count()

        def fault():
            number = next(numbers)
            is_file_operation = not self.operations[-1][0].startswith("store")
            if number == at or (for_good and number > at and is_file_operation):
                self.is_killed = error is Killed
                raise error

        self.fault = fault

    def before(self, operation, what):
        if self.is_killed:
            raise Killed
        if operation not in ("stat", "list", "open"):  # which is how a rank waits for a file
            for rank in self.job.ranks:
                rank.idle_polls = 0
        self.operations.append((operation, what))
        self.fault()

    def __getattr__(self, name):
        def call(key, *arguments):
            # How often a rank polls depends on timing, so only what sends or takes a message counts.
            if name in ("set", "compare_set") or (name == "get" and key.count("/") > 3):
                self.before("store " + name, key)
            elif self.is_killed:
                raise Killed
            return getattr(self.job.store, name)(key, *arguments)

        return call


class Job:
    def __init__(self, disk, size=2):
        self.disk, self.store, self.now = disk, dist.HashStore(), 0.0
        self.ranks = [Rank(self, number) for number in range(size)]

    def run(self, work):
        """What `work(rank number)` returned or raised on each rank."""
        outcomes = [None] * len(self.ranks)

        def main(rank):
            _current.rank = rank
            try:
                outcomes[rank.number] = work(rank.number)
            except BaseException as error:
                outcomes[rank.number] = error
            rank.has_left = True

        threads = [threading.Thread(target=main, args=(rank,), daemon=True) for rank in self.ranks]
        for rank in self.ranks:
            rank.operations, rank.has_left = [], False
        self.disk.before = lambda operation, path: _current.rank.before(operation, path)
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(120)
            assert not thread.is_alive(), "a rank hangs"
        self.disk.heal()
        return outcomes
