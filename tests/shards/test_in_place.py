import random

import pytest
import torch
from support.files import shards
from support.trees import assert_same

import shardckpt
from shardckpt.shards.reading import in_place

STEP = 512 << 10


def around_the_steps(seed):
    """Tensors that end just before, on and just after the edge of a step, among ones of any length."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    lengths = [chance.randint(1, 6) * STEP + chance.choice([-1, 0, 0, 1]) for _ in range(4)]
    lengths += [chance.randrange(1, 5 * STEP) for _ in range(3)] + [1, 40 * STEP * (seed % 2)]
    chance.shuffle(lengths)
    return {str(at): torch.randint(256, (length,), dtype=torch.uint8) for at, length in enumerate(lengths)}


@pytest.mark.parametrize("seed", range(8))
def test_a_shard_hashed_as_it_is_copied_equals_one_hashed_afterwards(tmp_path, seed):
    state = around_the_steps(seed)
    at_once = shardckpt.save(state, tmp_path / "a").path
    afterwards = shardckpt.save_async(state, tmp_path / "b").result().path
    assert {file.name for file in shards(at_once)} == {file.name for file in shards(afterwards)}
    assert_same(shardckpt.read(at_once), state)


def test_the_digests_are_those_of_the_copy_where_a_tensor_changes_behind_it(run, monkeypatch):
    state, copy = {"t": torch.zeros(4 * STEP, dtype=torch.uint8)}, in_place.copy_memory

    def copy_and_change(*arguments):
        copy(*arguments)
        state["t"] += 1

    with monkeypatch.context() as patch:
        patch.setattr(in_place, "copy_memory", copy_and_change)
        shardckpt.save(state, run)
    assert_same(shardckpt.read(run)["t"], torch.arange(4, dtype=torch.uint8).repeat_interleave(STEP))
