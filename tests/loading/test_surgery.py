"""rename=, resize=, and read(dtype=, device=)."""

import pytest
import torch
from support.ranks import on_ranks
from support.setups import MOMENTS, Model, build
from support.trees import assert_same, frozen, network, take_step, training_state
from torch import nn

import shardckpt


def named(kind=torch.optim.Adam, **layers):
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return {"model": model, "optimizer": kind(model.parameters())}


def stepped(state, run):
    take_step(**state)
    shardckpt.save(state, run, step=1)
    return state


def test_optimizer_state_follows_a_rename(run):
    saved = stepped(named(fc=nn.Linear(6, 6), fc2=nn.Linear(6, 6)), run)
    for names, rename in [
        (("head", "fc2"), {"model.fc": "model.head"}),
        (("fc2", "fc"), {"model.fc": "model.fc2", "model.fc2": "model.fc"}),
    ]:
        target = named(**{name: nn.Linear(6, 6) for name in names})
        assert shardckpt.resume(target, run, rename=rename) == 1
        assert_same(*([frozen(side["optimizer"]), *side["model"].parameters()] for side in (target, saved)))


def test_a_rename_moves_between_entries_and_in_or_out_of_a_module(run):
    saved = {"net": network(0), "average": network(2), "epoch": 3}
    shardckpt.save(saved, run)
    target = {"model": nn.ModuleDict({"body": network(1)}), "layer": nn.Linear(6, 10), "progress": {"epoch": 0}}
    shardckpt.load(target, run, rename={"net": "model.body", "average.0": "layer", "epoch": "progress.epoch"})
    assert_same(frozen(target["model"]["body"]), frozen(saved["net"]))
    assert_same([frozen(target["layer"]), target["progress"]], [frozen(saved["average"][0]), {"epoch": 3}])
    shardckpt.load(lone := network(1), run, rename={"average": "model"})
    assert_same(frozen(lone), frozen(saved["average"]))
    assert shardckpt.load({"net": lone}, run, rename={"average": "net"}).skipped == (
        "net: another entry was renamed to it",
    )


@pytest.mark.parametrize("old", ["state_dict.fc", "model.fc"])
def test_a_rename_in_a_converted_file(tmp_path, run, old):
    torch.save({"state_dict": (saved := named(fc=nn.Linear(2, 2))["model"]).state_dict()}, tmp_path / "in.pt")
    shardckpt.convert(tmp_path / "in.pt", run)
    shardckpt.load(target := named(head=nn.Linear(2, 2))["model"], run, rename={old: "model.head"})
    assert_same(frozen(target.head), frozen(saved.fc))


def test_names_that_match_nothing_are_refused_before_any_change(run):
    shardckpt.save(network(0), run)
    with pytest.raises(
        shardckpt.MismatchError, match=r"(?s)model.y: named in resize.*model.x: named in rename.*Nothing"
    ):
        shardckpt.load(network(1), run, rename={"model.x": "model.0"}, resize=["model.y"])
    with pytest.raises(shardckpt.UsageError, match="rename is a dict"):
        shardckpt.load(network(1), run, rename=["model.x"])


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adafactor])
@pytest.mark.parametrize("rows", [2, 5])
def test_a_resize_loads_the_overlap_and_gives_new_rows_zero_moments(run, rows, kind, has_stepped):
    saved, target = stepped(named(kind, old=nn.Linear(6, 3)), run), named(kind, head=nn.Linear(6, rows))
    if has_stepped:
        take_step(**target)
    initial = frozen(target["model"].head)
    shardckpt.load(target, run, rename={"model.old": "model.head"}, resize=["model.head"])
    for name, parameter in target["model"].head.named_parameters():
        old = saved["model"].old.get_parameter(name)
        assert_same(parameter, torch.cat([old[:rows], initial[name][3:]]))
        for field, value in saved["optimizer"].state[old].items():
            grown = (
                torch.cat([value[:rows], value.new_zeros(max(rows - 3, 0), *value.shape[1:])])
                if value.shape[:1] == (3,)
                else value
            )
            assert_same(target["optimizer"].state[parameter][field], grown)
    take_step(**target)


def test_a_resize_names_what_it_cannot_do(run):
    stepped(named(head=nn.Linear(6, 3)), run)
    with torch.device("meta"), pytest.raises(shardckpt.MismatchError, match="no initial values"):
        shardckpt.load(named(head=nn.Linear(6, 4)), run, resize=["model.head"])
    with pytest.raises(shardckpt.MismatchError, match=r"head.bias: shape \(3,\)"):
        shardckpt.load(named(head=nn.Linear(6, 4)), run, resize=["model.head.weight"])


def larger_vocabulary(kind, run):
    (saved := build(kind, 0)).train(range(2))
    shardckpt.save(saved.target, run, step=2)
    make = Model.__init__

    def with_more_words(model):
        make(model)
        model.head.weight = model.embed.weight = nn.Parameter(torch.full((14, 7), 0.5))
        model.rising = model._modules.pop("up")
        vars(model)["up"] = model.rising  # for forward(), and not as a submodule

    Model.__init__ = with_more_words
    target = build(kind, 1)
    if kind == "fsdp":
        target.train(range(1))
    before = target.gathered() if kind == "fsdp" else None
    shardckpt.resume(target.target, run, resize=["model.head.weight"], rename={"model.up": "model.rising"})
    found, expected = target.gathered(), saved.gathered()
    words = expected["embed.weight"]
    new_rows = before["embed.weight"]["value"][11:] if before else torch.full((3, 7), 0.5)
    words.update({name: torch.cat([words[name], torch.zeros(3, 7)]) for name in MOMENTS})
    words["value"] = torch.cat([words["value"], new_rows])
    assert_same(found, {name.replace("up.", "rising."): value for name, value in expected.items()})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fsdp", "zero2+bf16", "zero3+bf16"])
def test_surgery_on_sharded_targets(run, kind):
    on_ranks(2, larger_vocabulary, kind, run)


def test_read_casts_floating_tensors_but_not_counts(run):
    saved = {**training_state(), "sparse": torch.eye(3).to_sparse(), "codes": torch.arange(3)}
    shardckpt.save(saved, run)
    found = shardckpt.read(run, dtype=torch.bfloat16, device="cpu")
    assert_same(found["model"], frozen(saved["model"].bfloat16()))
    assert_same([found["sparse"], found["codes"]], [saved["sparse"], saved["codes"]])
    fields = found["optimizer"]["state"]["model.0.bias"]
    assert (fields["exp_avg"].dtype, fields["step"].dtype) == (torch.bfloat16, torch.float32)
    for options in ({"dtype": torch.int8}, {"device": "nowhere"}, {"device": "meta"}):
        with pytest.raises(shardckpt.UsageError):
            shardckpt.read(run, **options)


@pytest.mark.parametrize("position", [0, 1])
def test_state_that_was_saved_by_position_is_skipped_by_position(run, position):
    saved = named(fc=nn.Linear(6, 6))
    take_step(**saved)
    shardckpt.save({**saved, "optimizer": saved["optimizer"].state_dict()}, run)
    target = named(fc=nn.Linear(6, 6))
    result = shardckpt.load(target, run, skip=[f"optimizer.state.{position}"])
    assert list(target["optimizer"].state_dict()["state"]) == [1 - position]
    assert result.skipped == (f"optimizer.state.{position}: skipped as asked",)
