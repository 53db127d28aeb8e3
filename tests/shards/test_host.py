"""Threads and slots."""

import pytest
import torch

import shardckpt
from shardckpt.host import buffers, machine


@pytest.mark.parametrize(
    "cores, ranks, expected", [(2, 1, (4, 3)), (16, 1, (16, 8)), (96, 8, (12, 6)), (224, 8, (16, 8))]
)
def test_threads_follow_the_cores_of_a_rank(monkeypatch, cores, ranks, expected):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert (machine.threads(), machine.threads(in_background=True)) == expected


def test_reading_and_writing_share_their_slots(run, monkeypatch, small_shards):
    made, make = [], buffers.Buffer.__init__
    monkeypatch.setattr(buffers.Buffer, "__init__", lambda buffer, size: made.append(size) or make(buffer, size))
    state = {"t": torch.randn(3_000_000)}
    for compress in (False, True):
        shardckpt.save(state, run, compress=compress)
        shardckpt.load(state, run, check_first=False)
        assert shardckpt.verify(run).ok
    assert set(made) == {buffers.SLOT_BYTES} and len(made) <= machine.threads()
