"""Whatever one framework saved at one world size, every other loads at any, bit for bit."""

import pytest
import torch
from support.ranks import on_ranks
from support.setups import build
from support.trees import assert_same

import shardckpt

pytest.importorskip("deepspeed")
pytestmark = [pytest.mark.xdist_group("resharding"), pytest.mark.slow]
SETUPS = {
    0: ["plain"],
    1: ["zero0", "zero2+bf16", "zero3", "fsdp"],
    2: ["ddp", "fsdp", "tp", "zero1+fp16", "zero2+offload", "zero3+bf16+init"],
    3: ["fsdp", "zero1+bf16+acc32", "zero2", "zero3+fp16+subgroups"],
    4: ["hsdp", "fsdp+tp", "zero2+bf16", "zero3"],
}
FROZEN = ("frozen.weight", "frozen.bias")


def save_each(kinds, folder):
    expected = {}
    for kind in kinds:
        setup = build(kind, seed=0)
        setup.train(range(2))
        shardckpt.save(setup.target, folder / kind, step=2)
        expected[folder / kind] = setup.gathered()
    return expected


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = [
        on_ranks(world, save_each, kinds, tmp_path_factory.mktemp(f"of{world}-")) for world, kinds in SETUPS.items()
    ]
    return {run: state for ranks in folders for run, state in ranks[0].items()}


def as_stored_by(kind, state):
    """What has no master is held in the target's own dtype."""
    dtype = torch.bfloat16 if "bf16" in kind else torch.float16 if "fp16" in kind else torch.float32
    return {**state, **{name: {"value": state[name]["value"].to(dtype).float()} for name in FROZEN}}


def load_each(kind, saved):
    fresh_ones = list(saved)[len(kind) % 6 :: 6]
    stepped = build(kind, seed=1)
    for run, expected in saved.items():
        stepped.train([7])
        setups = [stepped]
        if run in fresh_ones:
            setups.append(build(kind, seed=2))
        for setup in setups:
            assert shardckpt.resume(setup.target, run) == 2
            assert_same(setup.gathered(), as_stored_by(kind, expected), f"{run.parent.name}/{run.name}")
    return len(saved)


@pytest.mark.parametrize("world, kind", [(world, kind) for world, kinds in SETUPS.items() for kind in kinds])
def test_it_loads_what_every_setup_saved(saved, world, kind):
    assert set(on_ranks(world, load_each, kind, saved)) == {sum(map(len, SETUPS.values()))}


def test_read_gives_whole_tensors(saved):
    for run, expected in saved.items():
        state = shardckpt.read(run)["optimizer"]["state"]
        assert_same(state["model.up.weight"]["exp_avg"], expected["up.weight"]["exp_avg"])
        assert "model.head.weight" not in state and "model.frozen.weight" not in state
