"""Parts of DTensors that several ranks hold, with different values."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.rank_states import warnings_of
from support.ranks import on_ranks
from support.trees import assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardckpt
from shardckpt.cli.reports import show_checkpoints
from shardckpt.integrations.dcp import Reader

pytestmark = pytest.mark.slow
WARNING = "ranks have different values for the same part of a DTensor"
REMARK = "has only one rank's values"


def build(layout, seed=0, layers=1, device="cpu"):
    """Two pairs of ranks, which are replicas of each other or pipeline stages."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pair", "part"))
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(4, 4, device=device) for _ in range(layers)))
    fully_shard(model, mesh=mesh if layout == "replicas" else mesh["part"])
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def pair():
    return dist.get_rank() // 2


def train(state):
    state["model"](torch.ones(2, 4)).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def local_values(state):
    parameters, fields = list(state["model"].parameters()), state["optimizer"].state
    moments = [value for parameter in parameters for name, value in fields[parameter].items() if name != "step"]
    return [tensor.to_local().detach().clone() for tensor in parameters + moments]


def save_twice(run, layout, differ):
    """The last stage has more layers, so the stages share only some of their names."""
    train(state := build(layout, seed=pair() * differ, layers=1 + 20 * pair() * differ * (layout == "stages")))
    return [warnings_of(shardckpt.save, state, run) for _ in range(2)]


@pytest.mark.parametrize("layout", ["replicas", "stages"])
def test_unequal_copies_are_reported_once(run, layout):
    assert on_ranks(4, save_twice, run, layout, False) == [["", ""]] * 4
    for first, second in on_ranks(4, save_twice, run, layout, True):
        assert WARNING in first and not second
    assert [bool(each.unequal) for each in shardckpt.checkpoints(run)] == [False, False, True, True]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_every_reader_tells_of_unequal_copies(run, tmp_path, capsys):
    def plain():
        return {"model": (model := nn.Sequential(nn.Linear(4, 4))), "optimizer": torch.optim.AdamW(model.parameters())}

    on_ranks(4, save_twice, equal := tmp_path / "equal", "replicas", False)
    on_ranks(4, save_twice, run, "replicas", True)
    shardckpt.copy(run, copied := tmp_path / "copied")
    readers = [
        shardckpt.read,
        lambda source: shardckpt.load(plain(), source),
        lambda source: dcp.load({"model": plain()["model"].state_dict()}, storage_reader=Reader(source)),
        lambda source: shardckpt.convert(source, tmp_path / "out.pt", force=True),
        lambda source: shardckpt.average([source, equal], tmp_path / "mean.pt", force=True),
    ]
    for reader in readers:
        assert [warnings_of(reader, source).count(REMARK) for source in (equal, run, copied)] == [0, 1, 1]
    assert "model.0.bias" in warnings_of(shardckpt.read, run)
    show_checkpoints(shardckpt.checkpoints(run), str(run))
    assert capsys.readouterr().out.count("unequal copies") == 2


def drift_later(run):
    state = build("replicas", layers=20)
    shardckpt.save(state, run)
    state["model"][17].weight.detach().to_local().add_(pair())
    warnings = " ".join(warnings_of(shardckpt.save, state, run) for _ in range(20))
    state["model"][17].weight.detach().to_local().zero_()
    shardckpt.save(state, run)
    return warnings


def test_the_sample_finds_a_later_drift_and_follows_it(run):
    assert all(WARNING in found for found in on_ranks(4, drift_later, run))
    before, *during, after = (each.unequal for each in shardckpt.checkpoints(run))
    assert before == after == () and set(during[4:]) == {("model.17.weight",)}


def resume_marked_weights(run, layout, device):
    def marked(**options):
        state = build(layout, **options)
        for parameter in state["model"].parameters():
            shardckpt.per_rank(parameter)
        return state

    train(saved := marked(seed=pair()))
    for _ in range(2):
        assert warnings_of(shardckpt.save, saved, run) == ""
        assert warnings_of(shardckpt.load, loaded := marked(seed=5, device=device), run) == ""
        train(saved), train(loaded)
        assert_same(local_values(loaded), local_values(saved))
        saved = loaded


@pytest.mark.parametrize(("layout", "device"), [("replicas", "cpu"), ("stages", "cpu"), ("stages", "meta")])
def test_marked_weights_and_their_state_are_each_rank_s_own(run, layout, device):
    on_ranks(4, resume_marked_weights, run, layout, device)


def resume_marked_state(run):
    weight = (saved := build("replicas"))["model"][0].weight
    saved["optimizer"].state[weight].update(step=1, residual=shardckpt.per_rank(torch.full_like(weight, pair())))
    expected = local_values(saved)
    for _ in range(2):  # the second save needs the mark to have come back
        assert warnings_of(shardckpt.save, saved, run) == ""
        shardckpt.load(saved := build("replicas"), run)
        assert_same(local_values(saved), expected)


def test_so_is_marked_state(run):
    on_ranks(4, resume_marked_state, run)
