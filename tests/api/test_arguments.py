"""A wrong type is a UsageError that names the argument, and nothing is written."""

import inspect

import numpy as np
import pytest
import torch
from support.files import contents
from support.ranks import on_ranks
from support.runs import fill, state, steps

import shardckpt
from shardckpt.api.load import LoadOptions
from shardckpt.api.save import SaveOptions
from shardckpt.integrations.dcp import Reader, Writer

CALLS = [getattr(shardckpt, name) for name in shardckpt.__all__ if name.islower()] + [
    shardckpt.Checkpointer,
    Reader,
    Writer,
]
WITH_A_FOLDER = [call for call in CALLS if {"dir", "dst", "b"} & inspect.signature(call).parameters.keys()]


@pytest.mark.parametrize("call", WITH_A_FOLDER, ids=lambda call: call.__name__)
def test_every_argument_of_every_call(tmp_path, run, call):
    first, second = fill(run, 1, 2)
    usual = {"target": state(), "dir": run, "src": run, "dst": tmp_path / "new", "a": first, "b": second}
    usual |= {"sources": [first, second], **({"metrics": {}} if call is shardckpt.add_metrics else {})}
    names = set(inspect.signature(call).parameters)
    if "options" in names:
        names |= set((LoadOptions if call in (shardckpt.load, shardckpt.resume) else SaveOptions).__annotations__)
    given, before = {name: usual[name] for name in names & usual.keys()}, contents(tmp_path)
    for name in names - {"options", "target", *(["metrics"] if call is shardckpt.Checkpointer else [])}:
        for wrong in (object(), [1.5], 1j, torch.ones(2)):
            with pytest.raises(shardckpt.UsageError, match=name):
                call(**{**given, name: wrong})
    assert contents(tmp_path) == before and not (tmp_path / "new").exists()


def test_text_is_no_flag_and_no_number(run):
    for name, wrong in (("compress", "false"), ("keep", "3"), ("keep", True), ("timeout", "60")):
        with pytest.raises(shardckpt.UsageError, match=f"{name} is .*, not {wrong!r}"):
            shardckpt.save(state(), run, **{name: wrong})


def test_numpy_s_scalars_and_iterators_are_taken(run):
    fill(run, 1)
    fill(run, np.int64(2), keep=np.int64(1), pin=np.float32(1) < 2, compress=0, timeout=np.float32(5))
    assert steps(run) == [2] and shardckpt.checkpoints(run)[0].pins == ("kept",)
    assert list(shardckpt.read(run, keys=iter(["w"]))) == ["w"]
    assert shardckpt.load({**state(), "new": 1}, run, skip=iter(["new"])).step == 2


def wrong_on_one_rank(run):
    with pytest.raises(shardckpt.ShardckptError, match="keep is a whole number"):
        shardckpt.save(state(), run, keep="3" if torch.distributed.get_rank() else 3)


def test_the_other_ranks_hear_of_it(run):
    on_ranks(2, wrong_on_one_rank, run)


@pytest.mark.parametrize("name", ["batch_size", "shuffle", "seed", "group", "signals"])
def test_the_classes_check_theirs_too(name):
    with pytest.raises(shardckpt.UsageError, match=name):
        shardckpt.Preemption(signals="x") if name == "signals" else shardckpt.DataLoader(range(4), **{name: "2"})
