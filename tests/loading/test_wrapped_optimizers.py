"""New optimizers of an FSDP2 model, inside objects that are no optimizers themselves."""

import copy
from collections import OrderedDict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support.rank_states import Holder, warnings_of
from support.ranks import on_ranks
from support.trees import assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_map_only

import shardckpt

pytestmark = pytest.mark.slow
LENIENT = StateDictOptions(strict=False)


class Several:
    """Several optimizers that step as one. Two are alike but for their parameters."""

    def __init__(self, model):
        first, second = model
        self.optimizers = [torch.optim.AdamW([first.weight]), torch.optim.AdamW([second.weight])]
        self.optimizers.append(torch.optim.SGD([first.bias, second.bias], lr=0.1, momentum=0.9))
        self.calls = 0

    def state_dict(self):
        self.calls += 1
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_state_dict(self, state):
        for optimizer, own in zip(self.optimizers, state, strict=True):
            optimizer.load_state_dict(own)


class Trainer:
    def __init__(self, model, several):
        self.model, self.several, self.itself = model, several, self

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizers": self.several.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.several.load_state_dict(state["optimizers"])


class InARecord(Trainer):
    def state_dict(self):
        return SimpleNamespace(optimizers=self.several.state_dict())

    def load_state_dict(self, state):
        self.several.load_state_dict(state.optimizers)


TARGETS = {
    "as a field": lambda model, several: {"all": SimpleNamespace(trainer=Trainer(model, several))},
    "in a record": lambda model, several: {"model": model, "optimizers": InARecord(model, several)},
    "beside": lambda model, several: {"model": model, "optimizers": several},
    "together": lambda model, several: {"trainer": Trainer(model, several)},
}


def build(is_split=True, device="cpu", kind=Several):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 5, device=device), nn.Linear(5, 1, device=device))
    if is_split:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, kind(model)


def train(model, several):
    losses = []
    for _ in range(2):
        (loss := model(torch.arange(10.0).view(2, 5)).square().mean()).backward()
        for optimizer in several.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def whole_state(several):
    fields = (fields for optimizer in several.optimizers for fields in optimizer.state.values())
    return [{name: t.full_tensor() if type(t) is DTensor else t.clone() for name, t in each.items()} for each in fields]


def save(run, target, is_split):
    train(*(parts := build(is_split)))
    shardckpt.save(TARGETS[target](*parts), run)
    return whole_state(parts[1]), train(*parts)


def resume(run, target, is_split, device="cpu"):
    parts = build(is_split, device)
    assert warnings_of(shardckpt.load, TARGETS[target](*parts), run) == ""
    assert parts[1].calls == 1
    return whole_state(parts[1]), train(*parts)


@pytest.mark.parametrize(("target", "device"), [("beside", "cpu"), ("together", "cpu"), ("beside", "meta")])
def test_they_continue_bit_for_bit(run, target, device):
    expected = on_ranks(2, save, run, target, True)
    assert_same(on_ranks(2, resume, run, target, True, device), expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("before", "after"), [(2, 3), (1, 2), (2, 1)])
def test_their_state_takes_the_new_model_s_split(run, target, before, after):
    state, losses = on_ranks(before, save, run, target, before > 1)[0]
    for found_state, found_losses in on_ranks(after, resume, run, target, after > 1):
        assert_same(found_state, state)
        assert found_losses == pytest.approx(losses)


def resume_a_whole_factor(run):
    (model, several), factor = build(), torch.arange(25.0).view(5, 5)
    several.optimizers[2].add_param_group({"params": [model[0].weight]})
    several.optimizers[2].state[model[0].weight]["factor"] = factor
    shardckpt.save(TARGETS["beside"](model, several), run)
    several.optimizers[2].state.clear()
    shardckpt.load(TARGETS["beside"](model, several), run)
    found = several.optimizers[2].state[model[0].weight]["factor"]
    assert type(found) is torch.Tensor and torch.equal(found, factor)


def test_what_a_split_model_s_optimizer_kept_whole_stays_whole(run):
    on_ranks(2, resume_a_whole_factor, run)


class Copying(Several):
    def state_dict(self):
        return copy.deepcopy(super().state_dict())


def load_copies(run):
    with pytest.raises(shardckpt.MismatchError, match="optimizers.0: saved split over ranks, and nothing shows how"):
        shardckpt.load(TARGETS["beside"](*build(kind=Copying)), run)


def test_state_whose_optimizer_cannot_be_told_is_refused(run):
    on_ranks(2, save, run, "beside", True)
    on_ranks(2, load_copies, run)


class Gathering(Trainer):
    """It saves whole tensors, and splits them again by itself."""

    def state_dict(self):
        return tree_map_only(DTensor, DTensor.full_tensor, {"model": dict(self.model.state_dict())}) | {
            "optimizers": [self.changed(own, DTensor.full_tensor) for own in self.several.state_dict()]
        }

    def load_state_dict(self, state):
        def split(whole):
            mesh = self.model[0].weight.device_mesh
            return DTensor.from_local(whole, mesh, [Replicate()]).redistribute(mesh, [Shard(0)])

        self.model.load_state_dict(tree_map_only(torch.Tensor, split, state["model"]))
        self.several.load_state_dict([self.changed(own, split) for own in state["optimizers"]])

    def changed(self, own, change):
        for key, fields in own["state"].items():
            own["state"][key] = {name: change(value) if value.dim() else value for name, value in fields.items()}
        return own


def resume_gathered(run):
    train(*(saved := build()))
    shardckpt.save({"trainer": Gathering(*saved)}, run)
    shardckpt.load({"trainer": Gathering(*(loaded := build()))}, run)
    assert train(*loaded) == train(*saved)


def test_an_object_that_gathers_its_tensors_gets_whole_ones(run):
    on_ranks(2, resume_gathered, run)


class Stage:
    """One pipeline stage, whose optimizer's state goes by position or by name."""

    def __init__(self, seed, extra_layers, by_name):
        mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("stage", "part"))
        stage = mesh.get_coordinate()[0]
        torch.manual_seed(seed + stage)
        layers = OrderedDict((f"layer{stage}{at}", nn.Linear(5, 5)) for at in range(1 + stage * extra_layers))
        self.model = fully_shard(nn.Sequential(layers), mesh=mesh["part"])
        self.optimizers, self.by_name = [torch.optim.AdamW(self.model.parameters())], by_name

    def state_dict(self):
        return get_state_dict(self.model, self.optimizers)[1] if self.by_name else self.optimizers[0].state_dict()

    def load_state_dict(self, state):
        if self.by_name:
            set_state_dict(self.model, self.optimizers, model_state_dict={}, optim_state_dict=state, options=LENIENT)
        else:
            self.optimizers[0].load_state_dict(state)


def resume_stages(run, extra_layers, by_name):
    saved = Stage(0, extra_layers, by_name)
    for _ in range(2):
        train(saved.model, saved)
        assert warnings_of(shardckpt.save, {"model": saved.model, "optimizer": saved}, run) == ""
        loaded = Stage(7, extra_layers, by_name)
        assert warnings_of(shardckpt.load, {"model": loaded.model, "optimizer": loaded}, run) == ""
        assert train(loaded.model, loaded) == train(saved.model, saved)
        saved = loaded


@pytest.mark.parametrize(
    ("world", "extra_layers", "by_name"), [(4, 0, False), (4, 1, False), (2, 1, False), (4, 1, True)]
)
def test_each_pipeline_stage_gets_its_own_state(run, world, extra_layers, by_name):
    on_ranks(world, resume_stages, run, extra_layers, by_name)


def resume_stages_in_objects(run):
    saved, loaded = Stage(0, 0, False), Stage(7, 0, False)
    train(saved.model, saved)
    shardckpt.save({"parts": SimpleNamespace(model=saved.model), "optimizer": saved}, run)
    shardckpt.load({"parts": SimpleNamespace(model=loaded.model), "optimizer": loaded}, run)
    for _ in range(2):
        assert train(loaded.model, loaded) == train(saved.model, saved)


def test_stages_are_told_apart_by_a_model_in_an_ordinary_object_too(run):
    on_ranks(4, resume_stages_in_objects, run)


COLLIDING = {
    "its model is inside an object": lambda stage: {"model": Forwarding(stage.model), "optimizer": stage.optimizers[0]},
    "under a tuple key": lambda stage: {"model": stage.model, ("optimizer", 0): stage},
    "as the whole target": lambda stage: stage.state_dict(),
}


class Forwarding:
    def __init__(self, model):
        self.state_dict, self.load_state_dict = model.state_dict, partial(model.load_state_dict, strict=False)


def assert_resumed(saved, loaded, target, run):
    shardckpt.load(target, run)
    moments = [
        [fields["exp_avg"].to_local() for fields in each.optimizers[0].state.values()] for each in (saved, loaded)
    ]
    assert_same(*moments)


def resume_colliding_stages(run, target, is_new):
    saved, loaded = Stage(0, 0, False), Stage(7, 0, False)
    for _ in range(2):
        train(saved.model, saved)
        if not is_new:
            train(loaded.model, loaded)
        shardckpt.save(COLLIDING[target](saved), run)
        assert_resumed(saved, loaded, COLLIDING[target](loaded), run)
    loaded.model.load_state_dict(saved.model.state_dict())
    assert train(loaded.model, loaded) == train(saved.model, saved)


@pytest.mark.parametrize(
    ("target", "is_new"), [*((target, False) for target in COLLIDING), *((target, True) for target in [*COLLIDING][:2])]
)
def test_stages_whose_state_collides_each_get_their_own(run, target, is_new):
    on_ranks(4, resume_colliding_stages, run, target, is_new)


def resume_stages_with_the_same_names(run):
    saved, loaded = Stage(0, 0, False), Stage(7, 0, False)
    for stage in (saved, loaded):
        stage.model = nn.Sequential(fully_shard(nn.Linear(5, 5), mesh=stage.model[0].weight.device_mesh))
        for parameter in stage.model.parameters():
            parameter.detach().to_local().add_(dist.get_rank())
        stage.optimizers = [torch.optim.AdamW(stage.model.parameters())]
        train(stage.model, stage)
        for parameter in stage.model.parameters():
            shardckpt.per_rank(parameter)
    shardckpt.save({"model": saved.model, "optimizer": saved}, run)
    assert_resumed(saved, loaded, {"model": loaded.model, "optimizer": loaded}, run)


def test_so_do_stages_that_share_their_names_and_mark_their_parameters(run):
    on_ranks(4, resume_stages_with_the_same_names, run)


def resume_beside_a_stage_without_state(run):
    saved, loaded = Stage(0, 0, False), Stage(7, 0, False)
    if is_trained := dist.get_rank() >= 2:
        train(saved.model, saved)
    shardckpt.save({"model": saved.model, "optimizer": Holder([saved])}, run)
    shardckpt.load({"model": loaded.model, "optimizer": Holder([loaded])}, run)
    assert len(loaded.optimizers[0].state) == 2 * is_trained
    assert train(loaded.model, loaded) == train(saved.model, saved)


def test_a_stage_without_state_gets_none_of_another_s(run):
    on_ranks(4, resume_beside_a_stage_without_state, run)


def resume_a_stage_that_was_frozen(run):
    saved, loaded = Stage(0, 0, False), Stage(7, 0, False)
    if was_trained := dist.get_rank() >= 2:
        train(saved.model, saved)
    shardckpt.save({"model": saved.model} | ({"optimizer": saved} if was_trained else {}), run)
    result = shardckpt.load({"model": loaded.model, "optimizer": loaded}, run, strict=False)
    return len(loaded.optimizers[0].state), result.skipped


def test_a_stage_that_saved_no_optimizer_gets_none_of_another_s_state(run):
    counts, skipped = zip(*on_ranks(4, resume_a_stage_that_was_frozen, run), strict=True)
    assert counts == (0, 0, 2, 2) and skipped[0] == ("optimizer: not in the checkpoint",)


def save_with_an_average_on_one_replica(run):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "part"))
    model, _ = build(False)
    train(model, several := Several(fully_shard(model, mesh=mesh["part"])))
    average = {} if mesh.get_coordinate()[0] else {"average": SimpleNamespace(weight=model[0].weight.detach().clone())}
    shardckpt.save(TARGETS["beside"](model, several) | average, run)
    return whole_state(several)


def test_an_object_that_only_one_replica_has_does_not_make_it_a_stage(run):
    expected = on_ranks(4, save_with_an_average_on_one_replica, run)[0]
    assert_same(on_ranks(1, resume, run, "beside", False)[0][0], expected)


def save_drifting_replicas(run):
    """Like stages, each pair of ranks has a mesh of its own. But they have the same names."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "part"))
    model, several = build(False)
    several = Several(fully_shard(model, mesh=mesh["part"]))
    train(model, several)
    several.optimizers[0].state[model[0].weight]["exp_avg"].to_local().add_(1e-6 * mesh.get_coordinate()[0])
    shardckpt.save(TARGETS["beside"](model, several), run)


def test_replicas_that_nothing_declares_need_a_choice(run):
    on_ranks(4, save_drifting_replicas, run)
    with pytest.raises(shardckpt.MismatchError, match="optimizers.0.state.0.exp_avg: it differs between ranks.*rank="):
        shardckpt.load(TARGETS["beside"](*build(False)), run)
    model, several = build(False)
    assert not shardckpt.load(TARGETS["beside"](model, several), run, rank=0).skipped
    assert several.calls == 1
    train(model, several)


class OnTheFirstRank:
    """Its state_dict() is a collective, which gives only the first rank tensors."""

    def __init__(self, value):
        self.value, self.calls = value, 0

    def state_dict(self):
        self.calls += 1
        return {"model": {} if dist.get_rank() else {"weight": self.value}}

    def load_state_dict(self, state):
        self.value = state["model"].get("weight")


def count_calls(run):
    shardckpt.save({"all": SimpleNamespace(inner=OnTheFirstRank(torch.ones(2)))}, run)
    shardckpt.load({"all": SimpleNamespace(inner=(inner := OnTheFirstRank(torch.zeros(2))))}, run)
    return inner.calls, inner.value if inner.value is None else inner.value.tolist()


def test_all_ranks_ask_an_inner_object_equally_often(run):
    assert on_ranks(2, count_calls, run) == [(1, [1, 1]), (1, None)]
