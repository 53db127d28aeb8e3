"""Parts of DTensors that several ranks hold, with different values."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.files import DATA
from support.forgery import Forgery
from support.rank_states import warnings_of
from support.ranks import on_ranks
from support.trees import assert_same
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardckpt
from shardckpt.cli.reports import show_checkpoints
from shardckpt.integrations.dcp import Reader

pytestmark = pytest.mark.slow
WARNING = "ranks have different values for the same part of a DTensor"
REMARK = "has each rank's values"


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


def test_the_sample_finds_a_later_drift_and_later_saves_follow_it(run):
    assert all(WARNING in found for found in on_ranks(4, drift_later, run))
    before, *during, after = (each.unequal for each in shardckpt.checkpoints(run))
    assert before == after == () and set(during[4:]) == {("model.17.weight",)}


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


@pytest.mark.parametrize(
    ("layout", "device", "options"),
    [("replicas", "cpu", {}), ("stages", "meta", {"compress": True}), ("stages", "cpu", {"overlap": True})],
)
def test_V5_each_rank_gets_its_own_copy_back(run, layout, device, options):
    on_ranks(4, resume_unequal, run, layout, device, options)
    assert shardckpt.verify(run)


def part(value, placement=Replicate(), size=4):  # noqa: B008
    """Each rank's copy of a whole tensor, or its row of one."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return DTensor.from_local(torch.full((size,), float(value)), mesh, [placement])


def save_copies(run):
    """Large, or the lowest rank would write them all anyway. The first two ranks agree."""
    value = max(dist.get_rank(), 1)
    return shardckpt.save({name: part(value, size=3 << 17) for name in "abc"}, run).bytes_written


def load_copies(run, kind):
    size = 3 << 17
    make = {
        "alike": lambda: part(0, size=size),
        "split": lambda: part(0, Shard(0), size // dist.get_world_size()),
        "plain": lambda: torch.zeros(size),
    }[kind]
    assert REMARK in warnings_of(shardckpt.load, target := {name: make() for name in "abc"}, run)
    values = torch.cat([each.to_local() if type(each) is DTensor else each for each in target.values()])
    return values.unique().item()


def test_V5_any_other_target_gets_the_first_rank_s_copy(run):
    assert on_ranks(3, save_copies, run)[0] == pytest.approx(2 * 3 * (3 << 19), rel=0.01)
    assert on_ranks(3, load_copies, run, "alike") == [1, 1, 2]
    for world, kind in [(3, "split"), (3, "plain"), (2, "alike"), (4, "alike")]:
        assert on_ranks(world, load_copies, run, kind) == [1] * world
    assert [tensor.unique().item() for tensor in shardckpt.read(run).values()] == [1] * 3


def with_one_odd_element():
    """The first samples do not hold it, so only a comparison in full finds it."""
    odd = part(0, size=100_000)
    odd.to_local()[-1] = dist.get_rank()
    return odd


def assert_comes_back(odd, run):
    shardckpt.load(loaded := {"odd": part(9, size=100_000)}, run, strict=False)
    assert_same(loaded["odd"].to_local(), odd.to_local())


def resume_one_odd_element(run, other):
    odd = with_one_odd_element()
    for seen in (part(dist.get_rank()), part(0)):
        shardckpt.save({"seen": seen, "odd": odd}, run)
        shardckpt.save({"epoch": 1}, other)
    assert_comes_back(odd, run)


def save_after_a_restart(run):
    shardckpt.load(state := {"seen": part(9), "odd": part(9, size=100_000)}, run)
    assert WARNING in warnings_of(shardckpt.save, state, run)
    assert_comes_back(with_one_odd_element(), run)


def test_once_some_copies_have_differed_all_are_compared_in_full(run, tmp_path):
    on_ranks(2, resume_one_odd_element, run, tmp_path / "other")
    on_ranks(2, save_after_a_restart, run)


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


@pytest.mark.parametrize(("names", "values"), [(["a", "ab", "b"], [0, 1, 1]), (["a", "b", "ab"], [0, 1, 2])])
def test_a_tie_does_not_carry_one_stage_s_values_to_another(run, names, values):
    assert on_ranks(3, resume_ties, run, names, values) == values


def nines_on_mesh(ranks):
    return DTensor.from_local(torch.full((2,), 9.0), DeviceMesh("cpu", ranks), [Replicate(), Shard(0)])


def load_on_mesh(run, ranks):
    tensor = nines_on_mesh(ranks)
    shardckpt.load({"t": tensor}, run)
    return tensor.to_local().unique().item()


@pytest.mark.parametrize(("ranks", "expected"), [([[0, 1], [2, 3]], [0, 1, 2, 3]), ([[0, 2], [1, 3]], [0, 0, 1, 1])])
def test_what_1_1_18_saved_goes_back_only_to_the_same_partners(run, ranks, expected):
    """Each rank saved its number on the first mesh. On the second, the last rank has the same box as then."""
    shutil.copytree(DATA / "release-1.1.18" / "unequal", run)
    assert on_ranks(4, load_on_mesh, run, ranks) == expected


def load_past_a_malformed_copy(run):
    tensor = nines_on_mesh([[0, 1], [2, 3]])
    with pytest.raises(shardckpt.DamagedError, match="a copy of t does not fit its boxes"):
        shardckpt.load({"t": tensor}, run)
    return tensor.to_local().unique().item()


@pytest.mark.parametrize("fault", ["no tensor", "wrong shape"])
def test_a_malformed_own_copy_is_refused_on_every_rank_before_any_change(run, fault):
    shutil.copytree(DATA / "release-1.1.18" / "unequal", run)
    forgery = Forgery(run / "save-00000001", rank=3)
    if fault == "no tensor":
        forgery.index["own_values"][-1][-1] = None  # in the place of its part
    else:
        forgery.index["own_tensors"], forgery.index["boxes"] = [["float32", [1, 2], "cpu"]], [[[0, 0], [1, 2]]]
    forgery.write()
    assert on_ranks(4, load_past_a_malformed_copy, run) == [9] * 4


def save_beside_a_frozen_copy(run):
    frozen, trained = (nn.Parameter(part(dist.get_rank(), size=1 << 18), requires_grad=on) for on in (False, True))
    shardckpt.save({"frozen": frozen, "trained": trained}, run)
    trained.detach().to_local().add_(5)
    return shardckpt.save({"frozen": frozen, "trained": trained}, run).bytes_written


def test_a_frozen_own_copy_is_not_written_again(run):
    assert on_ranks(2, save_beside_a_frozen_copy, run)[0] == pytest.approx(2 << 20, rel=0.05)


def save_nan_in_a_copy(run):
    shardckpt.save({"weight": nn.Parameter(part(torch.nan if dist.get_rank() else 0))}, run)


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
