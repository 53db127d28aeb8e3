"""Long plain data takes a shorter way through a load, and ends as short data does."""

from collections import deque

import pytest
import torch

import shardckpt


@pytest.mark.parametrize("count", [3, 100, 50_000])
def test_the_callers_containers_are_filled(run, count):
    saved = {
        "losses": [at / 7 for at in range(count)],
        "memory": deque(((at, (b"x", None)) for at in range(count)), maxlen=10**6),
        "seen": {f"key {at}": at for at in range(count)},
    }
    shardckpt.save(saved, run)
    target = {"losses": [1.0], "memory": deque(maxlen=10**6), "seen": {"key 1": -1, "mine": 5}}
    given = dict(target)
    shardckpt.load(target, run, skip=["seen.key 1"], strict=False)
    assert all(target[name] is given[name] for name in given)
    assert target == {**saved, "seen": {**saved["seen"], "key 1": -1, "mine": 5}}
    shardckpt.load(target, run)
    assert target == saved == shardckpt.read(run)


def test_a_base_that_changes_between_two_saves_gets_a_new_digest(run):
    model = torch.nn.Sequential(torch.nn.Linear(40, 40).requires_grad_(False), torch.nn.Linear(40, 2))
    shardckpt.save(model, run, step=1, trainable_only=True)
    model[0].weight.numpy()[17, 3] += 1  # which no version counter sees
    shardckpt.save(model, run, step=2, trainable_only=True)
    assert shardckpt.load(model, run, step=2).step == 2
    with pytest.raises(shardckpt.MismatchError):
        shardckpt.load(model, run, step=1)
