"""Machines as threads, each with a test disk, so that any one file operation or transfer can be made to fail."""

import threading
import time
from queue import Empty, Queue
from types import SimpleNamespace

import torch.distributed as dist

import shardckpt
from shardckpt.api.session import Session
from shardckpt.ranks.store_team import StoreTeam
from support.disk import Killed

_current = threading.local()
_READING = ("list", "stat", "open")


def install(monkeypatch):
    for module in ("save", "load"):
        monkeypatch.setattr(f"shardckpt.api.{module}.current_session", lambda: _current.machine.session)
        monkeypatch.setattr(f"shardckpt.api.{module}.team_for", lambda call, *_: _current.machine.team(call))
    monkeypatch.setattr("shardckpt.ranks.peers.Pair", lambda store, *rest: _Pair(store, *rest))
    monkeypatch.setattr("shardckpt.ranks.peers.dist", SimpleNamespace(PrefixStore=lambda name, store: (name, store)))
    monkeypatch.setattr("shardckpt.ranks.peers._PARTING_SECONDS", 60)
    monkeypatch.setattr("shardckpt.storage.location.BACKOFF_SECONDS", (0,))


class _Pair:
    """Like gloo's, it fails at both ends once it is closed or either has died."""

    keys = ()

    def __init__(self, place, side, seconds, polls):
        name, store = place
        self.machine, self.side = store.machine, side
        self.ends = self.machine.job.wires.setdefault(name, {})
        self.arrived, self.is_closed = Queue(), False
        self.ends[side] = self
        try:
            next(_ for _ in polls() if len(self.ends) == 2 or self.machine.job.has_lost_one)
            if len(self.ends) < 2:
                raise RuntimeError("nobody is there")
        except BaseException:
            self.close()
            raise

    def _check(self):
        if any(end.is_closed or end.machine.is_dead for end in self.ends.values()):
            raise RuntimeError("the connection is closed")

    def send(self, memory):
        self._check()
        if len(memory) > 4096:  # a shard, and not a request whose file operation is swept anyway
            try:
                self.machine.before("send", "")
            except (Killed, OSError):
                self.is_closed = True
        self._check()
        self.ends[1 - self.side].arrived.put(bytes(memory))

    def receive(self, memory, for_good=False):
        while True:
            try:
                memory[:] = self.arrived.get(timeout=0.01)
                return
            except Empty:
                self._check()

    def close(self):
        self.is_closed = True


class _Store:
    def __init__(self, machine, store):
        self.machine, self._store = machine, store

    def __getattr__(self, name):
        if self.machine.is_dead:
            raise dist.DistNetworkError("this machine is dead")
        return getattr(self._store, name)


class _Team(StoreTeam):
    def meeting_place(self, name):
        return _Store(self._store.machine, dist.PrefixStore(self._key(name), self._store.machine.job.store))

    def pause_after(self, waited):
        if self._store.machine.job.has_lost_one:  # so that the others give it up soon, and not before
            self.timeout = 0.05
        return 0.0005


class Machine:
    def __init__(self, job, number, disk):
        self.job, self.number, self.disk, self.session = job, number, disk, Session()
        self.changes, self.fault, self.is_dead = [], lambda: None, False
        self._lock = threading.Lock()

    def team(self, call):
        return _Team(_Store(self, self.job.store), list(range(len(self.job.machines))), self.number, call, timeout=60)

    def fail(self, at, error, for_good):
        def fault():
            number = len(self.changes) - 1
            if number == at or (for_good and number > at):
                self.is_dead = error is Killed
                raise RuntimeError("killed") if self.is_dead else error

        self.fault = fault

    def before(self, operation, path):
        if self.is_dead:
            raise RuntimeError("this machine is dead")
        if operation not in _READING:
            with self._lock:
                self.changes.append((operation, path))
                self.fault()


class Job:
    """One rank on each disk."""

    def __init__(self, disks):
        self.store, self.wires = dist.HashStore(), {}
        self.machines = [Machine(self, number, disk) for number, disk in enumerate(disks)]

    @property
    def has_lost_one(self):
        return any(machine.is_dead for machine in self.machines)

    def run(self, work):
        """What `work(rank, NodeLocal)` returned or raised on each."""
        outcomes = [None] * len(self.machines)

        def main(machine):
            _current.machine = machine
            try:
                outcomes[machine.number] = work(machine.number, shardckpt.NodeLocal(machine.disk / "run"))
            except BaseException as error:
                outcomes[machine.number] = error

        self.wires = {}
        threads = [threading.Thread(target=main, args=(machine,), daemon=True) for machine in self.machines]
        for machine, thread in zip(self.machines, threads, strict=True):
            machine.changes, machine.disk.before = [], machine.before
            thread.start()
        deadline = time.monotonic() + 120
        for machine, thread in zip(self.machines, threads, strict=True):
            thread.join(deadline - time.monotonic())
            assert not thread.is_alive(), "a rank hangs"
            machine.fault = lambda: None
        for machine in self.machines:
            machine.disk.heal()
        return outcomes
