"""The rule for copies, where test_copies_property.py does not reach."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.rank_states import warnings_of
from support.ranks import on_ranks
from support.trees import assert_same, network
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import shardckpt
from shardckpt.cli.inspect import describe
from shardckpt.cli.reports import show_checkpoints
from shardckpt.integrations.dcp import Reader, Writer
from shardckpt.storage.location import locate

slow = pytest.mark.slow
WARNING = "ranks have different values for the same weights"
REMARK = "The first rank's copy is taken"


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


@slow
@pytest.mark.parametrize("layout", ["replicas", "stages"])
def test_unequal_copies_are_reported_once(run, layout):
    assert on_ranks(4, save_twice, run, layout, False) == [["", ""]] * 4
    for first, second in on_ranks(4, save_twice, run, layout, True):
        assert WARNING in first and not second
    assert [bool(each.unequal) for each in shardckpt.checkpoints(run)] == [False, False, True, True]


def plain():
    return {"model": (model := nn.Sequential(nn.Linear(4, 4))), "optimizer": torch.optim.AdamW(model.parameters())}


def readers(folder, equal):
    """Each takes a source and options."""
    return [
        shardckpt.read,
        lambda source, **more: shardckpt.load(plain(), source, **more),
        lambda source, **more: dcp.load(
            {"model": plain()["model"].state_dict()}, storage_reader=Reader(source, **more)
        ),
        lambda source, **more: shardckpt.convert(source, folder / "out.pt", force=True, **more),
        lambda source, **more: shardckpt.convert(source, folder / "out.safetensors", force=True, **more),
        lambda source: shardckpt.average([source, equal], folder / "mean.pt", force=True),
    ]


@slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_every_reader_tells_of_replicas_that_have_drifted(run, tmp_path, capsys):
    on_ranks(4, save_twice, equal := tmp_path / "equal", "replicas", False)
    on_ranks(4, save_twice, run, "replicas", True)
    shardckpt.copy(run, copied := tmp_path / "copied")
    for reader in (*readers(tmp_path, equal), lambda source: shardckpt.diff(source, equal)):
        assert [warnings_of(reader, source).count(REMARK) for source in (equal, run, copied)] == [0, 1, 1]
    assert "model.0.bias" in warnings_of(shardckpt.read, run)
    show_checkpoints(shardckpt.checkpoints(run), str(run))
    assert capsys.readouterr().out.count("unequal copies") == 2


def save_stages(run, second_seed):
    train(state := build("stages", seed=pair() * second_seed))
    shardckpt.save(state, run)


@slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_every_reader_refuses_stages_with_the_same_names_until_one_is_chosen(run, tmp_path):
    for folder, seed in ((run, 1), (other := tmp_path / "other", 2), (equal := tmp_path / "equal", 0)):
        on_ranks(4, save_stages, folder, seed)
    (out := tmp_path / "out").mkdir()
    for reader in readers(out, equal):
        with pytest.raises((shardckpt.MismatchError, dcp.CheckpointException), match="model.0.*differs between.*rank="):
            reader(run)
    assert not list(out.iterdir())
    for reader in readers(out, equal)[:-1]:
        reader(run, rank=3)
    torch.manual_seed(1)
    assert (torch.load(out / "out.pt")["model"]["0.weight"] - nn.Linear(4, 4).weight).abs().max() < 0.002
    assert {each.key for each in shardckpt.diff(run, other) if each.key.startswith("model.0.bias")} == {
        "model.0.bias.2",
        "model.0.bias.3",
    }


def save_stages_of_other_sizes(run):
    """One stage is on two ranks and the other on one, and only their first layers have the same shapes."""
    stage = dist.get_rank() // 2
    mesh = [DeviceMesh("cpu", ranks) for ranks in ([0, 1], [2])][stage]

    def model(seed):
        torch.manual_seed(seed)
        layers = nn.Sequential(nn.Linear(4, 4), *(nn.Linear(4, 2 + stage) for _ in range(1 + stage)))
        return {name: tensor.clone() for name, tensor in layers.state_dict().items()}, fully_shard(layers, mesh=mesh)

    (expected, saved), (_, loaded) = model(stage), model(9)
    shardckpt.save(saved, run)
    shardckpt.load(loaded, run)
    assert_same(*([each.to_local() for each in side.parameters()] for side in (loaded, saved)))
    return expected


@slow
def test_stages_may_differ_in_their_shapes_and_their_number_of_ranks(run):
    for rank, expected in enumerate(on_ranks(3, save_stages_of_other_sizes, run)):
        assert_same(dict(shardckpt.read(run, rank=rank)["model"]), expected)
    assert shardckpt.verify(run).ok


def drift_and_come_back(run):
    state, unequal = build("replicas", layers=20), []
    for change in (0, pair(), 0):
        state["model"][17].weight.detach().to_local()[1, 2] = change
        unequal.append(shardckpt.checkpoints(shardckpt.save(state, run).path)[0].unequal)
    return unequal


@slow
def test_each_save_finds_what_differs_then(run):
    assert on_ranks(4, drift_and_come_back, run)[0] == [(), ("model.17.weight",), ()]


def resume_unequal(run, layout, device, options):
    def save(state):
        if options.get("overlap"):
            pending = shardckpt.save_async(state, run, **options)
            train(state)
            return pending.result()
        return shardckpt.save(state, run, **options)

    train(saved := build(layout, seed=pair(), layers=20))
    for _ in range(3):
        expected = local_values(saved)
        save(saved)
        shardckpt.load(loaded := build(layout, seed=5, layers=20, device=device), run)
        assert_same(local_values(loaded), expected)
        train(saved)


@slow
@pytest.mark.parametrize(
    ("layout", "device", "options"),
    [("replicas", "cpu", {}), ("stages", "meta", {"compress": True}), ("stages", "cpu", {"overlap": True})],
)
def test_C3_each_rank_gets_its_own_copy_back(run, layout, device, options):
    on_ranks(4, resume_unequal, run, layout, device, options)
    assert shardckpt.verify(run)


def part(value, placement=Replicate(), size=4):  # noqa: B008
    """Each rank's copy of a whole tensor, or its row of one."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return DTensor.from_local(torch.full((size,), float(value)), mesh, [placement])


def save_copies(run):
    """Large, or the lowest rank would write them all anyway. Each pair of ranks agrees."""
    value = pair()
    return shardckpt.save({name: part(value, size=3 << 17) for name in "abc"}, run).bytes_written


@slow
def test_C1_each_distinct_copy_is_written_once(run):
    assert on_ranks(4, save_copies, run)[0] == pytest.approx(2 * 3 * (3 << 19), rel=0.01)


def resume_ties(run, names, values):
    mesh, rank = init_device_mesh("cpu", (3, 1), mesh_dim_names=("stage", "part"))["part"], dist.get_rank()

    def stage(value):
        module = nn.Module()
        weight = nn.Parameter(DTensor.from_local(torch.full((1 << 18,), float(value)), mesh, [Shard(0)]))
        for name in names[rank]:
            module.register_parameter(name, weight)
        return module

    shardckpt.save(stage(values[rank]), run)
    shardckpt.load(loaded := stage(9), run)
    return next(loaded.parameters()).to_local().unique().item()


@slow
@pytest.mark.parametrize(("names", "values"), [(["a", "ab", "b"], [0, 1, 1]), (["a", "b", "ab"], [0, 1, 2])])
def test_a_tie_does_not_carry_one_stage_s_values_to_another(run, names, values):
    assert on_ranks(3, resume_ties, run, names, values) == values


def resume_a_tie_of_one_rank(run, values):
    last = torch.full((2,), values[0])
    best = torch.full((2,), values[1]) if dist.get_rank() else last
    shardckpt.save({"last": last, "best": best}, run)
    shardckpt.load(target := dict.fromkeys(("last", "best")), run)
    assert_same(target, {"last": last, "best": best})


@slow
@pytest.mark.parametrize("values", [(1.0, 1.0), (1.0, 2.0)])
def test_tensors_may_be_tied_on_one_rank_only(run, values):
    on_ranks(2, resume_a_tie_of_one_rank, run, values)


def save_beside_a_frozen_copy(run):
    frozen, trained = (nn.Parameter(part(dist.get_rank(), size=1 << 18), requires_grad=on) for on in (False, True))
    shardckpt.save({"frozen": frozen, "trained": trained}, run)
    trained.detach().to_local().add_(5)
    return shardckpt.save({"frozen": frozen, "trained": trained}, run).bytes_written


@slow
def test_a_frozen_own_copy_is_not_written_again(run):
    assert on_ranks(2, save_beside_a_frozen_copy, run)[0] == pytest.approx(2 << 20, rel=0.05)


def save_nan_in_a_copy(run):
    shardckpt.save({"weight": nn.Parameter(part(torch.nan if dist.get_rank() else 0))}, run)


@slow
def test_nan_in_a_rank_s_own_copy_is_noticed(run):
    on_ranks(2, save_nan_in_a_copy, run)
    assert shardckpt.checkpoints(run)[0].nan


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


@slow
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


@slow
def test_so_is_marked_state(run):
    on_ranks(4, resume_marked_state, run)


def save_drifted(run, kind):
    model, grid = network(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("pair", "part"))
    if kind == "fsdp1":
        hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_id": torch.device("cpu")}
        model = FullyShardedDataParallel(model, device_mesh=grid, **hybrid)
    elif kind == "zero":
        import deepspeed

        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000}}
        model = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    else:
        model = DistributedDataParallel(model, process_group=grid["part"].get_group() if kind == "stages" else None)
    for parameter in model.parameters():
        parameter.data.add_(pair())
    shardckpt.save(model, run)


@slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "zero", "stages"])
def test_C2_only_the_ranks_of_one_group_are_replicas(run, kind):
    on_ranks(4, save_drifted, run, kind)
    if kind == "stages":
        with pytest.raises(shardckpt.MismatchError, match="rank="):
            shardckpt.load(network(1), run)
    else:
        shardckpt.load(model := network(1), run)
        assert_same(model.state_dict(), network().state_dict())


def save_norms(run, through_dcp):
    model = DistributedDataParallel(network())
    model(torch.randn(4, 6) + dist.get_rank())
    state = {"model": model.module.state_dict()}
    dcp.save(state, storage_writer=Writer(run)) if through_dcp else shardckpt.save(state, run)
    return model.module.state_dict()


@slow
@pytest.mark.parametrize("through_dcp", [False, True])
def test_running_statistics_in_a_state_dict_count_as_buffers(run, through_dcp, caplog):
    first, second = on_ranks(2, save_norms, run, through_dcp)
    shardckpt.load(model := network(1), run)
    assert_same(model.state_dict(), first)
    assert_same(dict(shardckpt.read(run, rank=1)["model"]), dict(second))
    assert not caplog.text


def resume_alone(run, saver, together):
    torch.manual_seed(dist.get_rank())
    if dist.get_rank() == saver:
        shardckpt.save({"step": 1}, run, step=1, alone=True)
    dist.barrier()
    torch.manual_seed(100 + dist.get_rank())
    shardckpt.resume({"step": 0}, run, alone=not together)
    return torch.initial_seed()


@slow
@pytest.mark.parametrize("together", [False, True])
def test_only_the_rank_that_saved_alone_gets_its_generators_back(run, together):
    assert on_ranks(3, resume_alone, run, 1, together) == [100, 1, 102]
    shardckpt.resume({"step": 0}, run)
    assert torch.initial_seed() == 1


def resume_what_one_rank_had(run):
    rank = dist.get_rank()
    shardckpt.save({"offset": rank, "data": {}} | ({} if rank else {"name": "a", "data": {"pending": [7]}}), run)
    shardckpt.load(target := {"offset": None, "name": None, "data": {"pending": []}}, run)
    return target


@slow
def test_what_one_rank_had_goes_to_another_only_under_the_target_s_own_keys(run):
    expected = [{"offset": 0, "name": "a", "data": {"pending": [7]}}, {"offset": 1, "name": "a", "data": {}}]
    assert on_ranks(2, resume_what_one_rank_had, run) == expected
    assert {"key": "offset", "path": ["offset"], "value": "<per-rank>"} in describe(locate(run), None)["entries"]


def write_unequal_weights(run):
    dcp.save({"model": network(dist.get_rank()).state_dict()}, storage_writer=Writer(run))


@slow
def test_unequal_weights_from_dcp_are_shown_and_not_exported(run, tmp_path):
    on_ranks(2, write_unequal_weights, run)
    assert "model.0.weight" in shardckpt.checkpoints(run)[0].unequal
    with pytest.raises(shardckpt.MismatchError, match="--rank"):
        shardckpt.convert(run, tmp_path / "out.pt")
