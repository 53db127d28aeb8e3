"""A bit that flips on the disk, and leaves the file's size and time as they were."""

import os

import pytest
import torch
from support.files import flip, shards
from support.trees import assert_same, frozen
from torch import nn

import shardckpt


def rot(file, position=-9):
    before = file.stat()
    flip(file, position)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def adapted(base_seed=0, seed=0):
    torch.manual_seed(base_seed)
    base = [nn.Linear(128, 128).requires_grad_(False) for _ in range(6)]
    torch.manual_seed(seed)
    return nn.Sequential(*base, nn.Linear(128, 1))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("save", [shardckpt.save, lambda *a, **k: shardckpt.save_async(*a, **k).result()])
def test_a_save_does_not_link_a_shard_that_has_rotted(run, save, compress, caplog):
    for step in (1, 2, 3):
        path = save(adapted(seed=step), run, step=step, compress=compress).path
        assert shardckpt.verify(path).ok
        rot(shards(path)[0])
    assert caplog.text.count("written anew") == 2


def test_W7_each_linked_shard_has_its_turn(run, small_shards, monkeypatch):
    monkeypatch.setattr("shardckpt.host.trust.RECHECKED_BYTES", 1)
    model = adapted()
    for step in (1, 2):
        path = shardckpt.save(model, run, step=step, keep=1).path
    files = shards(path)
    for file in files:
        rot(file)
    rotten, left = {file.stat().st_ino for file in files}, []
    for _ in files:
        left.append(sum(file.stat().st_ino in rotten for file in shards(shardckpt.save(model, run).path)))
    assert left[0] > 1 and left[-1] == 0 and shardckpt.verify(shardckpt.checkpoints(run)[-1].path).ok


@pytest.mark.parametrize("call", [shardckpt.load, shardckpt.resume])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("position", [20, -9, -70_000])
def test_a_frozen_base_mends_the_shard_that_holds_it(run, call, compress, position, caplog):
    rot(shards(shardckpt.save(adapted(), run, step=1, compress=compress).path)[0], position)
    call(model := adapted(seed=1), run)
    assert_same(frozen(model), frozen(adapted()))
    assert "nothing is lost" in caplog.text


@pytest.mark.parametrize("call", [shardckpt.load, shardckpt.resume])
def test_another_base_mends_nothing(run, call):
    rot(shards(shardckpt.save(adapted(), run, step=1).path)[0])
    with pytest.raises(shardckpt.DamagedError):
        call(adapted(base_seed=1), run)
