"""A repeated save uses its last plan, and is right after every change that the cache could miss."""

import gc
import weakref
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from support.files import names
from support.rank_states import rows
from support.ranks import on_ranks
from support.setups import build
from support.trees import assert_same, take_step, training_state
from torch import nn

import shardckpt
from shardckpt.api.session import current_session, reset_session
from shardckpt.ranks.store_team import StoreTeam
from shardckpt.run.listing import Run
from shardckpt.saving.plan import planning
from shardckpt.storage.location import locate


def count_calls(set_attribute):
    counts = Counter()

    def counted(owner, name):
        real = getattr(owner, name)
        set_attribute(owner, name, lambda *given, **more: counts.update([name]) or real(*given, **more))

    counted(planning, "assign")
    counted(planning, "pack")
    counted(StoreTeam, "exchange")
    return counts


def assert_as_without_a_cache(state, root, save=shardckpt.save, **options):
    """The same values and the same files as from a process that has never saved."""
    save(state, root / "cached", step=2, **options)
    shardckpt.wait()
    current_session().plans.forget_plans()
    shardckpt.save(state, root / "fresh", step=2, **options)
    cached, fresh = (root / name / "step-00000002" for name in ("cached", "fresh"))
    assert_same(shardckpt.read(cached), shardckpt.read(fresh))
    assert names(cached) == names(fresh)
    assert shardckpt.checkpoints(cached)[0].partial == shardckpt.checkpoints(fresh)[0].partial


def varied():
    state = training_state(steps=0)
    twins = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))
    twins[1].weight = twins[0].weight
    return {**state, "twins": twins, "loose": [torch.randn(4, 4), torch.randn(4, 4)], "values": {"epoch": 1}}


def set_data(parameter, data):
    parameter.data = data


CHANGES = {
    "a step": lambda s: s["model"][0].weight.data.add_(1),
    "new .data": lambda s: set_data(s["model"][0].weight, torch.randn(10, 6)),
    "new strides": lambda s: set_data(s["model"][0].weight, torch.randn(6, 10).T),
    "a conjugate view": lambda s: s["loose"].__setitem__(0, torch.randn(4, 4, dtype=torch.cfloat).conj()),
    "a new shape": lambda s: set_data(s["model"][0].weight, torch.randn(6, 10)),
    "an empty shape": lambda s: s["loose"].__setitem__(0, torch.empty(0, 4)),
    "a new dtype": lambda s: s["model"].half(),
    "a new dtype of the same width": lambda s: s["loose"].__setitem__(0, s["loose"][0].view(torch.int32)),
    "frozen": lambda s: s["model"][0].requires_grad_(False),
    "tied": lambda s: setattr(s["twins"][2], "weight", s["twins"][0].weight),
    "tied through .data": lambda s: set_data(s["twins"][2].bias, s["twins"][0].bias.data),
    "tied to another": lambda s: setattr(s["twins"][1], "weight", s["twins"][2].weight),
    "untied": lambda s: setattr(s["twins"][1], "weight", nn.Parameter(torch.randn(3, 3))),
    "a parameter added": lambda s: s["twins"].append(nn.Linear(3, 3)),
    "a parameter removed": lambda s: setattr(s["twins"][0], "bias", None),
    "a tensor renamed": lambda s: s.update(loose={"a": s["loose"][0], "b": s["loose"][1]}),
    "tensors swapped": lambda s: s["loose"].reverse(),
    "a tensor declared per rank": lambda s: shardckpt.per_rank(s["loose"][0]),
    "optimizer state appears": lambda s: take_step(s["model"], s["optimizer"]),
    "a hyperparameter": lambda s: s["optimizer"].param_groups[0].update(lr=0.5),
    "a value": lambda s: s["values"].update(epoch=2, losses=[0.1, 0.2]),
    "a value becomes a tensor": lambda s: s["values"].update(epoch=torch.tensor(2)),
    "another target of the same structure": lambda s: s.update(varied(), model=training_state(5, 0)["model"]),
}


@pytest.mark.parametrize("save", [shardckpt.save, shardckpt.save_async], ids=["sync", "async"])
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_save_is_right_after(tmp_path, change, save):
    state = varied()
    shardckpt.save(state, tmp_path / "before")
    CHANGES[change](state)
    assert_as_without_a_cache(state, tmp_path, save)
    found = shardckpt.read(tmp_path / "cached")
    for key in ("model", "twins"):
        assert_same(found[key], state[key].state_dict())
    assert_same([found["loose"], found["values"]], [state["loose"], state["values"]])


@pytest.mark.parametrize("first", [{}, {"compress": True}, {"trainable_only": True}], ids=str)
@pytest.mark.parametrize("then", [{}, {"compress": True}, {"trainable_only": True}], ids=str)
def test_the_next_save_is_right_with_other_options(tmp_path, first, then):
    state = varied()
    state["model"][0].requires_grad_(False)
    shardckpt.save(state, tmp_path / "before", **first)
    state["model"][0].weight.add_(1)  # which changes the digest of a base that is left out
    assert_as_without_a_cache(state, tmp_path, **then)
    shardckpt.load(state, tmp_path / "cached")


class Elsewhere(nn.Parameter):
    """Says that it is on another device, and keeps its data on the CPU."""

    is_cpu, device = False, torch.device("xpu")
    detach = lambda self: self.data  # noqa: E731


def test_the_next_save_records_a_new_device(tmp_path):
    shardckpt.save({"t": nn.Parameter(torch.ones(3))}, tmp_path / "before")
    assert_as_without_a_cache({"t": Elsewhere(torch.ones(3))}, tmp_path)
    (checkpoint,) = Run(locate(tmp_path / "cached")).committed
    assert checkpoint.open(current_session().workspace).tree["t"].device == "xpu"
    with pytest.raises(shardckpt.UsageError, match="meta device"):
        shardckpt.save({"t": nn.Parameter(torch.ones(3, device="meta"))}, tmp_path / "before")


@pytest.mark.parametrize("save", [shardckpt.save, shardckpt.save_async], ids=["sync", "async"])
def test_a_repeated_save_refuses_a_bad_value_before_any_write(run, save):
    state = varied()
    shardckpt.save(state, run, step=1)
    state["values"]["epoch"] = object()
    with pytest.raises(shardckpt.UnsupportedError, match="values.epoch"):
        save(state, run, step=2)
    assert names(run) == ["step-00000001"]


def test_an_unchanged_structure_is_planned_and_packed_once(run, monkeypatch):
    state, counts = training_state(), count_calls(monkeypatch.setattr)
    for step in range(3):
        take_step(state["model"], state["optimizer"])
        shardckpt.save({**state, "history": [0.5] * step}, run)
        shardckpt.save(state["model"], run)  # in turn with another target
    assert counts == {"assign": 2, "pack": 2}


def test_the_cache_keeps_no_model_alive(run, session):
    state = training_state()
    shardckpt.save(state, run)
    shardckpt.save_async(state, run, overlap=True)
    shardckpt.wait()
    tensors = [*state["model"].state_dict().values(), *state["optimizer"].state[state["model"][0].bias].values()]
    alive = [weakref.ref(each) for each in (*state.values(), *(tensor.untyped_storage() for tensor in tensors))]
    del state, tensors
    gc.collect()
    assert [each() for each in alive] == [None] * len(alive)


def repeated(kind, run):
    setup = build(kind, 0)
    setup.train(range(1))
    target = {"setup": setup.target, "position": dist.get_rank()}
    if dist.get_rank() == 0:
        target["log"] = []
    shardckpt.save(target, run / "first", step=1)
    setup.train(range(1, 2))
    target.get("log", []).append(0.5)
    counts, seen = count_calls(setattr), []
    shardckpt.save(target, run / "first", step=2, progress=lambda *_: seen.append(dict(counts)))
    assert seen or dist.get_rank()  # under DDP, the first rank writes all of so small a model
    assert all(each == {"exchange": 1} for each in seen) and counts == {"exchange": 2}
    assert_as_without_a_cache(target, run, shardckpt.save_async)


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "zero2+bf16", "zero3"])
def test_a_repeated_save_on_many_ranks_starts_with_one_exchange(run, kind):
    on_ranks(2, repeated, kind, run)


def uneven_rows():
    start, stop = (0, 5, 12)[dist.get_rank() : dist.get_rank() + 2]
    return shardckpt.sharded(torch.arange(60.0).view(12, 5)[start:stop].clone(), shape=(12, 5), offset=(start, 0))


ONE_RANK_CHANGES = {
    "nothing": lambda s: None,
    "a value": lambda s: s.update(epoch=5),
    "a loose tensor": lambda s: s["loose"].add_(1),
    "a tensor added": lambda s: s["stage"].update(late=torch.ones(2)),
    "a value added": lambda s: s["stage"].update(note="x"),
    "an own tensor's shape": lambda s: s.update(expert=shardckpt.per_rank(torch.ones(7))),
    "its session": lambda s: reset_session(),
}


def changed_on_one_rank(root):
    for rank in (0, 1):
        for name, change in ONE_RANK_CHANGES.items():
            state = {"rows": rows(), "epoch": 1, "loose": torch.ones(3), "stage": {"t": torch.ones(2)}}
            state["expert"] = shardckpt.per_rank(torch.randn(3))
            shardckpt.save(state, root / "before")
            if dist.get_rank() == rank:
                change(state)
            assert_as_without_a_cache(state, root / f"{name} on {rank}")
            found = shardckpt.read(root / f"{name} on {rank}/cached", rank=dist.get_rank())
            assert_same(*([side[key] for key in ("epoch", "loose", "expert")] for side in (found, state)))
            assert state["stage"].keys() <= found["stage"].keys()
    assert_as_without_a_cache({**state, "rows": uneven_rows()}, root / "split")


def test_the_next_save_is_right_after_a_change_on_one_rank(tmp_path):
    on_ranks(2, changed_on_one_rank, tmp_path)
    assert_same(shardckpt.read(tmp_path / "split/cached")["rows"], torch.arange(60.0).view(12, 5))


def rates_drift_apart(run):
    state = training_state()
    shardckpt.save(state, run, step=1)
    state["optimizer"].param_groups[0]["lr"] += dist.get_rank()
    shardckpt.save_async(state, run, step=2)
    shardckpt.load(target := training_state(1), run)
    return target["optimizer"].param_groups[0]["lr"]


def test_a_repeated_save_keeps_settings_that_have_come_to_differ(run):
    assert on_ranks(2, rates_drift_apart, run) == [0.01, 1.01]
    with pytest.raises(shardckpt.MismatchError, match="optimizer.param_groups.0.lr: it belongs to one rank"):
        shardckpt.load(training_state(), run)
