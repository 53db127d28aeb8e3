"""Ranks that wait for a late one."""

import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks
from support.runs import fill

import shardckpt
from shardckpt.api import preemption
from shardckpt.ranks import store_team
from shardckpt.ranks.store_team import StoreTeam


class Counting:
    def __init__(self, store):
        self.store, self.times = store, []

    def __getattr__(self, name):
        self.times.append(time.monotonic())
        return getattr(self.store, name)


def meet(size, late, seconds):
    """Each rank's times of its messages, from the start."""
    shared, began = dist.HashStore(), time.monotonic()
    stores = [Counting(shared) for _ in range(size)]

    def call(rank):
        time.sleep(seconds * (rank in late))
        with StoreTeam(stores[rank], list(range(size)), rank, "save", 60) as team:
            for _ in range(2):
                assert team.exchange(rank, sum) == sum(range(size))

    threads = [threading.Thread(target=call, args=(rank,)) for rank in range(size)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert shared.num_keys() == size  # the offer, and each other rank's last meeting
    return [[each - began for each in store.times] for store in stores]


@pytest.mark.slow
@pytest.mark.parametrize("late", [0, 2])
def test_a_waiting_rank_sends_at_most_five_messages_a_second(late):
    assert max(sum(1.2 < each < 4.2 for each in times) for times in meet(3, {late}, 4.5)) <= 15


@pytest.mark.parametrize("late, named", [({3, 6}, "ranks 3, 6"), ({0}, "rank 0")])
def test_the_missing_ranks_are_logged_long_before_the_timeout(monkeypatch, caplog, late, named):
    monkeypatch.setattr(store_team, "_FIRST_NOTICE_SECONDS", 0.4)
    meet(8, late, 0.7)
    assert f"for {named} to call save" in caplog.text


def as_under_mpi(run):
    dist.distributed_c10d._get_default_store = lambda: dist.PrefixStore("", dist.Store())
    with pytest.raises(shardckpt.UnsupportedError, match="MPI backend has none"):
        fill(run, 1)
    if not dist.get_rank():
        shardckpt.copy(fill(run, 1, alone=True)[0], run.parent / "copy")


def test_a_backend_without_a_store_is_refused_with_advice(run):
    on_ranks(2, as_under_mpi, run)


@pytest.mark.parametrize(
    "kinds, bound, current, expected",
    [
        (["cpu", "cuda"], None, 0, "cpu"),
        (["xpu"], torch.device("xpu:3"), 0, "xpu:3"),
        (["cuda"], None, 1, "cuda:1"),
        (["cuda"], None, 0, "cuda:2"),  # which only has the model
    ],
)
def test_the_preemption_flag_is_where_the_group_takes_it(monkeypatch, kinds, bound, current, expected):
    gpus = SimpleNamespace(current_device=lambda: current, device_count=lambda: 4, memory_allocated=lambda at: at == 2)
    monkeypatch.setattr(torch, "get_device_module", lambda _: gpus)
    group = SimpleNamespace(_device_types=list(map(torch.device, kinds)), bound_device_id=bound)
    assert preemption._device_for(group) == torch.device(expected)
