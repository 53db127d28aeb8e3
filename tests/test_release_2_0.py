"""The frozen checkpoints of 2.0 keep opening, whole. Each has something that 1.1 did not write."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.files import DATA, flip
from support.forms_of_2_0 import ROWS, long_data, own_to_each_rank, part_of_rows
from support.ranks import on_ranks
from support.trees import assert_same

import shardckpt


@pytest.fixture
def frozen(tmp_path):
    return Path(shutil.copytree(DATA / "release-2.0", tmp_path / "runs"))


@pytest.mark.parametrize("name", ["long_data", "copies", "diverged", "trainer", *(f"node_local/{x}" for x in "abc")])
def test_each_is_intact(frozen, name):
    assert shardckpt.checkpoints(frozen / name) and shardckpt.verify(frozen / name).ok


def test_long_data(frozen):
    assert_same(shardckpt.read(frozen / "long_data"), long_data())


def test_a_run_that_diverged_and_was_scored_later(frozen):
    assert shardckpt.resume(target := {"model": torch.nn.Linear(50, 12, bias=False)}, frozen / "diverged") == 2
    assert_same(target["model"].weight.detach(), ROWS + 2)
    found = [(each.nan, each.metrics, each.pins) for each in shardckpt.checkpoints(frozen / "diverged")]
    assert found == [(False, {"loss": 0.25}, ("first",)), (False, {}, ()), (True, {}, ())]


def resume_own_copies(run):
    assert shardckpt.resume(target := own_to_each_rank(7), run) == 1
    return target["offset"], target["model"].running_mean.tolist()


def test_copies(frozen):
    assert on_ranks(2, resume_own_copies, frozen / "copies") == [(0, [0] * 3), (100, [1] * 3)]
    assert shardckpt.read(frozen / "copies")["offset"] == {0: 0, 1: 100}


def resume_on_machines(root, machines):
    target = {"rows": part_of_rows(torch.zeros_like(ROWS))}
    step = shardckpt.resume(target, shardckpt.NodeLocal(root / machines[dist.get_rank()]))
    return step, torch.equal(target["rows"], part_of_rows(ROWS))


@pytest.mark.parametrize("machines", ["abc", "ca"])
def test_node_local_also_without_one_machine(frozen, machines):
    assert set(on_ranks(len(machines), resume_on_machines, frozen / "node_local", machines)) == {(3, True)}


def test_a_trainers_folder_has_its_export_and_its_digests(frozen):
    folder = frozen / "trainer" / "checkpoint-2"
    weights = shardckpt.read(folder)["model"]
    assert all(torch.equal(tensor, weights[name]) for name, tensor in load_file(folder / "model.safetensors").items())
    flip(folder / "config.json", 5)
    assert not shardckpt.verify(folder).ok


@pytest.mark.slow
def test_a_trainers_folder_resumes(frozen, tmp_path):
    from support.trainers import train

    assert train(frozen / "trainer", True)[1] == pytest.approx(train(tmp_path / "unbroken")[1], rel=1e-4)
