"""Ordinary objects and containers of data."""

import argparse
import dataclasses
import datetime
import enum
import logging
import sys
import zoneinfo
from collections import deque
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from support.rank_states import Holder
from support.trees import assert_same
from torch import nn

import shardckpt


class Mode(enum.Enum):
    FAST = 0
    SLOW = 1


class Behaviour(enum.Enum):
    ONE = (1, "one")
    TWO = (2, "two")


class Rights(enum.IntFlag):
    READ = 1
    WRITE = 2


class Size(NamedTuple):
    width: int
    mode: Mode


@dataclasses.dataclass
class Config:
    rate: float
    size: Size


@dataclasses.dataclass(frozen=True, slots=True)
class Fixed:
    name: str


class Name(str):
    pass


class Settings(dict):
    __getattr__ = dict.get


def ordinary(n):
    return {
        "config": Config(n / 10, Size(n, Mode(n))),
        "fixed": [Fixed(str(at)) for at in range(3 - 2 * n)],
        "enums": (list(Behaviour)[n], Rights(3 - n)),
        "name": Name(n),
        "version": torch.torch_version.TorchVersion(f"2.{n}"),
        "settings": Settings(mode=Mode(n)),
        **without_a_class(n),
    }


def without_a_class(n):
    moment = datetime.datetime(2020, 1, 1 + n, 3, 4, 5, 6)
    aware = moment.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=n + 1)))
    dates = [moment, aware, moment.date(), moment.time(), datetime.timedelta(n, 2)]
    return {"dates": dates, "more": SimpleNamespace(n=n, inner=SimpleNamespace(when=moment))}


@pytest.mark.parametrize("converted", [False, True])
def test_objects_are_rebuilt_from_the_live_types(tmp_path, run, converted, caplog):
    saved, target = ordinary(0), ordinary(1)
    if converted:  # a pickle holds these in forms that only their own code knows
        for state in (saved, target):
            del state["fixed"]
        torch.save(saved, tmp_path / "in.pt")
    shardckpt.convert(tmp_path / "in.pt", run) if converted else shardckpt.save(saved, run)
    config = target["config"]
    assert shardckpt.load(target, run).skipped == ()
    assert_same(target, saved)
    assert target["config"] is config and type(config.size) is Size and caplog.text == ""


def test_read_leaves_the_rest_inert_and_names_it(run, caplog):
    shardckpt.save({**ordinary(0), "size": Size(3, 4)}, run)
    found = shardckpt.read(run)
    assert_same({key: found[key] for key in without_a_class(0)}, without_a_class(0))
    assert found["size"]._asdict() == {"width": 3, "mode": 4}
    assert isinstance(found["config"], shardckpt.ForeignObject) and found["config"].state["rate"] == 0
    assert f"config ({__name__}.Config)" in caplog.text
    shardckpt.load(target := dict.fromkeys(without_a_class(0)), run)
    assert_same(target, without_a_class(0))


def test_a_zone_returns_from_the_live_date_or_as_its_offset(run):
    moment = datetime.datetime(2020, 7, 1, tzinfo=(zone := zoneinfo.ZoneInfo("Europe/Paris")))
    shardckpt.save({"at": moment}, run)
    shardckpt.load(target := {"at": datetime.datetime.now(zone)}, run)
    assert target["at"] == shardckpt.read(run)["at"] == moment and target["at"].tzinfo is zone


def test_omegaconf_keeps_its_interpolations_and_flags(run):
    library = pytest.importorskip("omegaconf").OmegaConf
    shardckpt.save({"config": library.create({"a": 1, "b": "${a}", "c": [Mode.SLOW]})}, run)
    library.set_struct(live := library.create({"a": 2, "c": [Mode.FAST]}), True)
    shardckpt.load(target := {"config": live}, run)
    assert library.to_container(target["config"]) == {"a": 1, "b": "${a}", "c": [Mode.SLOW]}
    assert library.is_struct(target["config"])


def test_a_placeholder_or_a_bare_dict_never_replaces_a_live_object(run):
    shardckpt.save({"mode": Name("x"), "lock": {"a": 1}, "config": {"rate": 0.5}}, run)
    target = {"mode": Mode.SLOW, "lock": (lock := object()), "config": Config(0, None)}
    with pytest.raises(shardckpt.MismatchError, match="mode: a Mode cannot be made"):
        shardckpt.load(target, run)
    assert [line.split(":")[0] for line in shardckpt.load(target, run, strict=False).skipped][:2] == ["mode", "lock"]
    assert target == {"mode": Mode.SLOW, "lock": lock, "config": Config(0.5, None)}


def test_live_objects_inside_a_dataclass_take_their_state(run):
    saved, target = (Config(nn.Linear(2, 2), nn.Parameter(torch.randn(2))) for _ in range(2))
    layer, parameter = target.rate, target.size
    shardckpt.save({"state": saved}, run)
    shardckpt.load({"state": target}, run)
    assert target.rate is layer and target.size is parameter
    assert_same([layer.weight, parameter], [saved.rate.weight, saved.size])


def test_so_do_those_inside_a_namespace(run):
    saved, loaded = nn.Linear(2, 2), nn.Linear(2, 2)
    shardckpt.save({"all": argparse.Namespace(model=saved, mode=Mode.SLOW)}, run)
    shardckpt.load(state := {"all": argparse.Namespace(model=loaded, mode=Mode.FAST)}, run)
    assert state["all"] == argparse.Namespace(model=loaded, mode=Mode.SLOW)
    assert_same(loaded.state_dict(), saved.state_dict())


class Touchy(dict):
    __getattr__ = dict.__getitem__

    def update(self, *_):
        raise RuntimeError("not allowed")


def test_a_dict_may_show_its_items_as_attributes_and_forbid_update(run):
    shardckpt.save({"object": Holder({"settings": Touchy(rate=1)})}, run)
    shardckpt.load({"object": (holder := Holder({"settings": Touchy(rate=2)}))}, run)
    assert type(holder.state["settings"]) is Touchy and holder.state["settings"].rate == 1


class History(dict):
    def __setitem__(self, key, value):
        self.setdefault(key, []).append(value)


def test_a_dict_s_own_assignment_does_not_run_on_its_saved_items(run):
    shardckpt.save({"history": History(loss=[3, 2])}, run)
    shardckpt.load(state := {"history": History()}, run)
    assert state["history"] == {"loss": [3, 2]}


@dataclasses.dataclass
class Progress:
    epoch: int
    batch: int


@pytest.mark.parametrize("around", [lambda holder: holder, lambda holder: Holder([holder])], ids=["outer", "inner"])
def test_a_state_dict_may_be_an_ordinary_object(run, around, caplog):
    shardckpt.save({"object": around(Holder(Progress(1, 2)))}, run)
    shardckpt.load({"object": around(holder := Holder(Progress(0, 1)))}, run)
    assert holder.state == Progress(1, 2) and not caplog.text


def test_an_optimizer_s_helper_is_never_a_class_of_torch_or_python_or_one_to_import(run):
    model = nn.Linear(2, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    names = ("subprocess.Popen", "torch.nn.modules.linear.Linear", "this.Thing")
    optimizer.state[model.weight] = {name: shardckpt.ForeignObject(name, (), {"a": 1}) for name in names}
    shardckpt.save({"model": model, "optimizer": optimizer}, run)
    with pytest.raises(shardckpt.MismatchError) as raised:
        shardckpt.load({"model": model, "optimizer": torch.optim.SGD(model.parameters())}, run)
    assert all(f"{name} in the checkpoint, which is no plain class" in str(raised.value) for name in names)
    assert "this" not in sys.modules


def transitions(count):
    frames = torch.randn(count + 1, 4).unbind()
    return deque(((frames[at], at, frames[at + 1]) for at in range(count)), maxlen=8)


@pytest.mark.parametrize("count", [0, 2, 5, 8])
def test_a_replay_buffer_takes_the_saved_length_and_contents(run, count, caplog):
    caplog.set_level(logging.INFO)
    shardckpt.save({"replay": (saved := transitions(5))}, run)
    target = {"replay": (buffer := transitions(count))}
    first = buffer[0][0] if count else None
    shardckpt.load(target, run)
    assert_same(target["replay"], saved)
    assert target["replay"] is buffer and (first is None or buffer[0][0] is first)
    assert (f"replay had {count} entries" in caplog.text) == (count != 5)


def test_data_whose_live_parts_are_shared_or_do_not_fit_is_still_right(run):
    saved = {"list": [torch.randn(3) for _ in range(3)], "dict": {"a": torch.ones(2), "new": 1}, "plain": [[1], [2]]}
    saved.update(windows=[torch.randn(3), torch.randn(3)], nested=[[torch.randn(1)], [torch.randn(1), 2]])
    shardckpt.save({"data": saved}, run)
    base = torch.zeros(4)
    target = {"list": [torch.zeros(3)] * 3, "dict": {"a": torch.zeros(5), "old": 0}, "plain": [[]] * 2}
    target.update(windows=[base[:3], base[1:]], nested=[[torch.zeros(1)]] * 2)
    shardckpt.load({"data": target}, run)
    assert_same(target, saved)


def test_a_container_of_parameters_still_has_to_match(run):
    shardckpt.save({"weights": [torch.ones(2)]}, run)
    with pytest.raises(shardckpt.MismatchError, match="weights.1: not in the checkpoint"):
        shardckpt.load({"weights": [nn.Parameter(torch.ones(2)) for _ in range(2)]}, run)
