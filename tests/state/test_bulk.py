"""Large plain data goes into the shards, and comes back like any other."""

import random
from collections import deque, namedtuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import spec_reader
from support.files import flip, shards
from support.ranks import on_ranks
from support.trees import assert_same

import shardckpt
from shardckpt.shards.reading.reader import ShardReader

Transition = namedtuple("Transition", "frame action reward")


def bulk(seed=0):
    draw = random.Random(seed)
    return {
        "floats": [draw.random() for _ in range(40_000)],
        "buffer": deque((Transition(draw.randbytes(300), at % 4, 2**70) for at in range(1000)), 5000),
        "arrays": [np.full(50, draw.random()) for _ in range(1000)],
        "table": {(at, str(at)): draw.random() for at in range(15_000)},
        "seen": {draw.getrandbits(60) for _ in range(40_000)},
        "inner": {"blob": draw.randbytes(300_000), "mixed": [torch.ones(2), *range(40), draw.randbytes(150_000).hex()]},
    }


def test_V5_it_is_in_the_shards_and_fills_the_live_containers(run):
    folder = shardckpt.save(bulk(), run).path
    assert (folder / "manifest").stat().st_size < 2000 and shardckpt.verify(run).ok
    target = bulk(1)
    buffer = target["buffer"]
    shardckpt.load(target, run)
    assert_same(target, bulk())
    assert target["buffer"] is buffer and type(buffer[0]) is Transition
    assert shardckpt.read(run, keys=["floats.3", "inner.b*"]) == {
        "floats": [None] * 3 + [bulk()["floats"][3]] + [None] * 39_996,
        "inner": {"blob": bulk()["inner"]["blob"]},
    }
    assert spec_reader.read(folder)[0]["floats"] == bulk()["floats"]
    assert shardckpt.save(bulk(), run).bytes_reused > 1_000_000 and not shardckpt.diff(folder, run)


def test_it_is_read_only_where_it_is_wanted(run, monkeypatch):
    shardckpt.save({"model": (model := torch.nn.Linear(2, 2)), **bulk()}, run, step=1)
    lengths, stock = [], ShardReader.read

    def counted(self, wanted, *arguments):
        lengths.extend(span.stop - span.start for spans in wanted.values() for span in spans)
        return stock(self, wanted, *arguments)

    monkeypatch.setattr(ShardReader, "read", counted)
    shardckpt.resume(model, run), shardckpt.read(run, keys=["model"])
    assert sum(lengths) == 48


def test_damage_to_it_is_damage_like_any_other(run):
    shardckpt.save({"floats": bulk()["floats"], "step": 1}, run, step=1)
    flip(shards(shardckpt.save({"floats": bulk(1)["floats"], "step": 2}, run, step=2).path)[0])
    assert shardckpt.read(run, skip_damaged=True) == {"step": 2}
    assert shardckpt.resume(target := {"floats": []}, run) == 1 and target["floats"] == bulk()["floats"]


def each_its_own(run, save):
    rank = dist.get_rank()
    state = {"same": bulk()["floats"], "own": bulk(rank)["buffer"], "short_on_one": bulk()["floats"][: 40_000 * rank]}
    if save:
        shardckpt.save(state, run)
    shardckpt.load(target := {"same": [], "own": deque(maxlen=5000), "short_on_one": []}, run)
    return target == state


@pytest.mark.slow
def test_ranks_get_their_own_also_after_a_conversion(run, tmp_path):
    assert on_ranks(2, each_its_own, run, True) == [True, True]
    assert shardckpt.read(run)["own"] == {rank: bulk(rank)["buffer"] for rank in range(2)}
    assert on_ranks(2, each_its_own, shardckpt.convert(run, tmp_path / "again").path, False) == [True, True]
