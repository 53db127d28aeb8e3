"""Every option means the same inside a dict, a list, a dataclass, a named tuple and a namespace."""

from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from support.containers import RECORDS
from support.rank_states import Holder
from support.trees import assert_same, state_dicts
from torch import nn

import shardckpt
from shardckpt.cli.inspect import describe
from shardckpt.integrations.dcp import Reader
from shardckpt.storage.location import locate


@pytest.fixture(params=RECORDS)
def nested(request):
    """Puts entries two containers deep. It gives the target, and a function from a name to its dotted path there."""
    make = RECORDS[request.param]

    def nest(**entries):
        def path(name):
            if request.param in ("list", "tuple"):
                return f"job.0.{list(entries).index(name)}"
            return f"job.inner.{name}"

        return {"job": make(inner=make(**entries))}, path

    return nest


def trained(seed, rows=5, head="head"):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embed": nn.Embedding(rows, 3), head: nn.Linear(3, 1)})
    optimizer = torch.optim.AdamW(model.parameters())
    model[head](model.embed(torch.arange(rows))).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.fixture
def saved(run, nested):
    shardckpt.save(nested(**(state := trained(0)))[0], run)
    return state


def moments(state, parameter):
    return state["optimizer"].state[parameter]["exp_avg"]


def test_optimizer_state_follows_the_parameter_s_name(run, nested, saved):
    model = trained(1)["model"]
    state = {"model": model, "optimizer": torch.optim.AdamW(list(model.parameters())[::-1])}
    shardckpt.load(nested(**state)[0], run)
    assert_same(model.state_dict(), saved["model"].state_dict())
    assert_same(moments(state, model.head.weight), moments(saved, saved["model"].head.weight))


def test_a_mismatch_changes_nothing(run, nested, saved):
    target, path = nested(**(state := trained(1, head="output")))
    before = state_dicts(state)
    with pytest.raises(shardckpt.MismatchError, match=f"{path('model')}.output.weight: not in the checkpoint"):
        shardckpt.load(target, run)
    assert_same(state_dicts(state), before)


def test_without_strict_what_is_missing_stays(run, nested, saved):
    state, best, counters = trained(1, head="output"), torch.ones(2), Holder({"seen": 1})
    before = state["model"].output.weight.clone()
    target, path = nested(**state, best=best, counters=counters)
    result = shardckpt.load(target, run, strict=False)
    assert_same([state["model"].output.weight.data, best, counters.state], [before.data, torch.ones(2), {"seen": 1}])
    assert_same(state["model"].embed.weight, saved["model"].embed.weight)
    assert f"{path('best')}: not in the checkpoint" in result.skipped


def test_so_it_does_in_plain_data_and_in_an_object_s_state(run, nested):
    shardckpt.save(nested(data={"old": 1}, counters=Holder({"old": 1}))[0], run)
    data, counters = {"old": 0, "new": 2}, Holder({"old": 0, "new": 2})
    shardckpt.load(nested(data=data, counters=counters)[0], run, strict=False)
    assert data == counters.state == {"old": 1, "new": 2}


def test_skip(run, nested, saved):
    target, path = nested(**(state := trained(1)))
    shardckpt.load(target, run, skip=[f"{path('model')}.head"])
    assert_same(state["model"].head.weight, trained(1)["model"].head.weight)
    assert_same(state["model"].embed.weight, saved["model"].embed.weight)


def test_rename(run, nested, saved):
    target, path = nested(**(state := trained(1, head="output")))
    shardckpt.load(target, run, rename={f"{path('model')}.head": f"{path('model')}.output"})
    old, new = saved["model"].head.weight, state["model"].output.weight
    assert_same([new, moments(state, new)], [old, moments(saved, old)])


def test_rename_moves_a_model_out_of_its_container(run, nested, saved):
    state, path = trained(1), nested(**saved)[1]
    shardckpt.load(state, run, rename={path(name): name for name in state})
    assert_same(state_dicts(state), state_dicts(saved))


def test_resize(run, nested, saved):
    target, path = nested(**(state := trained(1, rows=7)))
    old, new = saved["model"].embed.weight, state["model"].embed.weight
    expected = [torch.cat([old.data, new.data[5:]]), torch.cat([moments(saved, old), torch.zeros(2, 3)])]
    shardckpt.load(target, run, resize=[f"{path('model')}.embed"])
    assert_same([new.data, moments(state, new)], expected)


def test_trainable_only(run, nested):
    def adapted(seed, base):
        model = trained(seed)["model"]
        model.embed = trained(base)["model"].embed.requires_grad_(False)
        return model

    shardckpt.save(nested(model=adapted(0, base=5))[0], run, trainable_only=True)
    assert shardckpt.checkpoints(run)[0].partial == "trainable-only"
    with pytest.raises(shardckpt.MismatchError, match="wrong base"):
        shardckpt.load(nested(model=adapted(1, base=6))[0], run)
    shardckpt.load(nested(model=(model := adapted(1, base=5)))[0], run)
    assert_same(model.state_dict(), adapted(0, base=5).state_dict())


def test_without_strict_a_dict_inside_an_object_s_state_is_still_one_value(run):
    def scheduler(*milestones):
        return torch.optim.lr_scheduler.MultiStepLR(trained(0)["optimizer"], milestones)

    shardckpt.save({"scheduler": scheduler(3, 6)}, run)
    shardckpt.load({"scheduler": (live := scheduler(4, 8))}, run, strict=False)
    assert sorted(live.milestones) == [3, 6]


def test_a_fraction_does_not_fit_a_tensor_of_integers(run, nested):
    shardckpt.save(nested(**trained(0), best=torch.tensor(0.75))[0], run)
    with pytest.raises(shardckpt.MismatchError, match="float32 in the checkpoint, and int64 here"):
        shardckpt.load(nested(**trained(1), best=torch.tensor(0))[0], run)


def test_data_beside_a_generator_takes_the_saved_size(run):
    first, second = (SimpleNamespace(rows=torch.ones(count), draws=np.random.default_rng(count)) for count in (5, 0))
    shardckpt.save({"buffer": first}, run)
    shardckpt.load({"buffer": second}, run)
    assert_same([second.rows, second.draws.random()], [first.rows, first.draws.random()])


@pytest.mark.parametrize("kind", ["dataclass", "named tuple", "namespace"])
def test_a_model_in_a_record_is_converted_like_one_in_a_dict(tmp_path, kind):
    def converted(name):
        folder = tmp_path / name
        shardckpt.save({"job": RECORDS[name](**trained(0))}, folder / "run")
        shardckpt.convert(folder / "run", folder / "out.safetensors")
        shardckpt.average([folder / "run"] * 2, folder / "mean.safetensors")
        shardckpt.convert(folder / "run", folder / "cast", dtype="bf16")
        shardckpt.load({"job": RECORDS[name](**(cast := trained(1)))}, folder / "cast")
        files = [safetensors.torch.load_file(folder / f"{file}.safetensors") for file in ("out", "mean")]
        keys = [entry["key"] for entry in describe(locate(folder / "run"), None)["entries"]]
        return *files, state_dicts(cast), keys, list(Reader(folder / "run").read_metadata().state_dict_metadata)

    assert_same(converted(kind), converted("dict"))
