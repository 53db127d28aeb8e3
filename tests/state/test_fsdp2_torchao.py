"""FSDP2 over TorchAO's weights. The float8 ones are gathered as float8, and their products are emulated on the CPU."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.files import DATA
from support.ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module

import shardckpt

float8 = pytest.importorskip("torchao.float8")
pytestmark = pytest.mark.slow


def build(seed, kind="float8", device="cpu", has_hook=False, slices=1, replicas=1):
    torch.manual_seed(seed)
    with torch.device(device):
        model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16))
    if kind == "float8":
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        float8.convert_to_float8_training(model, config=config)
    elif kind == "int8":
        from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight

        for layer in model:
            layer.weight = nn.Parameter(Int8QuantizedTrainingLinearWeight.from_float(layer.weight))
    shape = (replicas, dist.get_world_size() // slices // replicas, slices)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replica", "data", "tensor"))
    if slices > 1:
        from torchao.float8.float8_tensor_parallel import Float8ColwiseParallel, Float8RowwiseParallel

        parallelize_module(model, mesh["tensor"], {"0": Float8ColwiseParallel(), "1": Float8RowwiseParallel()})
    fully_shard(model, mesh=mesh["replica", "data"] if replicas > 1 else mesh["data"])
    if has_hook:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1)}


def forward(state):
    return state["model"](torch.randn(16, 16, generator=torch.Generator().manual_seed(0))).square().mean()


def train(state, steps=3):
    losses = []
    for _ in range(steps):
        (loss := forward(state)).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        float8.precompute_float8_dynamic_scale_for_fsdp(state["model"])
        losses.append(loss.item())
    return losses


def save_both(root, kind):
    train(state := build(0, kind))
    dcp.save(dict(enumerate(get_state_dict(*state.values()))), checkpoint_id=root / "dcp")
    pending = shardckpt.save_async(state, root / "ours", overlap=True)
    losses = train(state)
    pending.result()
    return losses


def resume_both(root, kind):
    theirs = build(1, kind)
    dcp.load(found := dict(enumerate(get_state_dict(*theirs.values()))), checkpoint_id=root / "dcp")
    set_state_dict(*theirs.values(), model_state_dict=found[0], optim_state_dict=found[1])
    expected = train(theirs)
    for device in ("cpu", "meta"):
        for has_hook in (False, True):
            shardckpt.load(ours := build(1, kind, device, has_hook), root / "ours")
            assert classes_in(ours) == classes_in(theirs)
            assert train(ours) == expected, (device, has_hook)
    return expected


def classes_in(state):
    weight = state["model"][0].weight
    with torch.no_grad():
        return [type(each.to_local()) for each in (weight, state["optimizer"].state[weight]["exp_avg"])]


@pytest.mark.parametrize(
    ("saved", "loaded", "world"),
    [("float8", "float8", 2), ("float8", "float8", 4), ("plain", "float8", 2), ("float8", "plain", 1)],
)
def test_it_resumes_as_with_dcp(tmp_path, saved, loaded, world):
    uninterrupted = on_ranks(2, save_both, tmp_path, saved)[0]
    resumed = on_ranks(world, resume_both, tmp_path, loaded)[0]
    assert (resumed == uninterrupted) == (saved == loaded)


def roll_back(run, slices):
    for has_hook in (False, True):
        train(state := build(0, has_hook=has_hook, slices=slices))
        shardckpt.save(state, run)
        expected = train(state)
        shardckpt.load(state, run)
        assert train(state) == expected
    shardckpt.load(new := build(1, slices=slices), run)
    float8.precompute_float8_dynamic_scale_for_fsdp(new["model"])
    assert train(new) == expected


@pytest.mark.parametrize("slices", [1, 2], ids=["fsdp2", "over tensor parallel"])
def test_a_roll_back_does_not_keep_the_scale_of_later_weights(run, slices):
    on_ranks(2 * slices, roll_back, run, slices)


def scales_of(model):
    return [layer.weight._local_tensor._precomputed_scale for layer in model]


def load_in_another_order(run):
    models = {"a": build(0)["model"], "b": build(1)["model"]}
    for model in models.values():
        float8.precompute_float8_dynamic_scale_for_fsdp(model)
    expected = [scales_of(model) for model in models.values()]
    shardckpt.save(models, run)
    shardckpt.load(dict(reversed(models.items())) if dist.get_rank() else models, run)
    assert [scales_of(model) for model in models.values()] == expected


def test_scales_are_right_where_the_ranks_order_their_targets_differently(run):
    on_ranks(2, load_in_another_order, run)


def load_in_turn(run):
    for has_hook in (False, True):
        train(state := build(0, has_hook=has_hook))
        shardckpt.save(state, run)
        expected = train(state)
        for rank in range(2):
            if rank == dist.get_rank():
                shardckpt.load(state, run, alone=True)
            dist.barrier()
        assert train(state) == expected


def test_ranks_that_load_alone_wait_for_no_other(run):
    on_ranks(2, load_in_turn, run)


def load_replicas_in_turn(run):
    train(state := build(0, replicas=2))
    shardckpt.save(state, run)
    mesh, expected = state["model"][0].weight.device_mesh, scales_of(state["model"])
    train(state)
    for replica in range(2):
        if replica == mesh.get_local_rank("replica"):
            shardckpt.load(state, run, group=mesh.get_group("data"))
        dist.barrier()
    assert scales_of(state["model"]) == expected


def test_the_ranks_of_one_replica_compute_its_scales(run):
    on_ranks(4, load_replicas_in_turn, run)


def fail_on_one_rank(run):
    train(state := build(0))
    shardckpt.save(state, run)
    state["model"].register_load_state_dict_post_hook(lambda *_: [None][dist.get_rank()])
    with pytest.raises(shardckpt.ShardckptError, match="IndexError" if dist.get_rank() else "Rank 1 .*IndexError"):
        shardckpt.load(state, run)


def test_a_rank_whose_hook_fails_leaves_no_other_in_a_collective(run):
    on_ranks(2, fail_on_one_rank, run)


def roll_back_parameters(run):
    train(state := build(0))
    shardckpt.save(parameters := dict(state["model"].named_parameters()), run)
    expected = train(state)[0]
    shardckpt.load(parameters, run)
    assert forward(state).item() == expected


def test_nor_do_parameters_that_are_loaded_without_their_model(run):
    on_ranks(2, roll_back_parameters, run)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_float8_model_without_fsdp2_takes_plain_weights(run, device):
    shardckpt.save(saved := nn.Sequential(nn.Linear(16, 16)), run)
    model = nn.Sequential(nn.Linear(16, 16, device=device))
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    wrapper = type(float8.convert_to_float8_training(model, config=config)[0].weight)
    shardckpt.load(model, run)
    assert type(model[0].weight) is wrapper and torch.equal(model[0].weight, saved[0].weight)


def test_a_float8_layer_whose_weight_is_computed_loads(run):
    def normed():
        model = float8.convert_to_float8_training(nn.Sequential(nn.Linear(16, 16)))
        nn.utils.parametrizations.weight_norm(model[0])
        return model

    shardckpt.save(saved := normed(), run)
    shardckpt.load(loaded := normed(), run)
    assert torch.equal(loaded[0].weight, saved[0].weight)


def quantized_from_meta(run):
    shardckpt.save(saved := build(0, "int8"), run)
    shardckpt.load(loaded := build(1, "int8", "meta"), run)
    assert torch.equal(forward(loaded), forward(saved))


def test_quantized_weights_leave_the_meta_device(run):
    on_ranks(2, quantized_from_meta, run)


def load_by_parts(run):
    """Its first weight counts from 0 to 511."""

    def check(weight):
        assert weight.full_tensor().flatten().tolist() == list(range(512))

    for device in ("cpu", "meta"):
        for has_hook in (False, True):
            shardckpt.load(model := build(1, device=device, has_hook=has_hook)["model"], run)
            check(model[0].weight)
    entries = build(1)["model"].state_dict()
    weight = entries["0.weight"]
    shardckpt.load({"model": entries}, run)
    check(weight)


def test_float8_weights_that_1_1_3_stored_per_rank_load(run):
    on_ranks(2, load_by_parts, shutil.copytree(DATA / "release-1.1.3" / "float8", run))


def resume_unequal_replicas(run):
    train(saved := build(dist.get_rank() // 2, replicas=2))
    shardckpt.save(saved, run)
    shardckpt.load(loaded := build(9, replicas=2), run)
    float8.precompute_float8_dynamic_scale_for_fsdp(loaded["model"])
    assert train(loaded) == train(saved)


def test_replicas_whose_float8_weights_differ_each_get_their_own(run):
    on_ranks(4, resume_unequal_replicas, run)
