"""Split tensors and tensor subclasses inside the state_dict() of an object that is no module or optimizer."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support.rank_states import Holder, rows
from support.ranks import on_ranks
from support.trees import assert_same
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.two_tensor import TwoTensor

import shardckpt


def pair(value):
    return TwoTensor(torch.full((2,), value), torch.full((2,), value + 1))


def split(local):
    return DTensor.from_local(local, init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(0)])


def test_a_subclass_comes_back_as_its_class(run):
    shardckpt.save({"object": Holder({"pair": pair(1.0)})}, run)
    shardckpt.load({"object": (holder := Holder({"pair": (before := pair(5.0))}))}, run)
    found = holder.state["pair"]
    assert (type(found), found.a.tolist(), found.b.tolist()) == (TwoTensor, [1, 1], [2, 2])
    assert before.a.tolist() == [5, 5]


@pytest.mark.parametrize(
    "target",
    [
        lambda: Holder({}),
        lambda: Holder({"pair": torch.ones(2)}),
        lambda: Holder({"pair": TwoTensor(torch.ones(3), torch.ones(3))}),
        dict,
        lambda: None,
    ],
)
@pytest.mark.parametrize("saved", [pair(1.0), SimpleNamespace(pair=pair(1.0))])
def test_a_subclass_that_nothing_can_rebuild_is_refused(run, saved, target):
    shardckpt.save({"object": Holder({"pair": saved})}, run)
    name = "object.pair.pair" if type(saved) is SimpleNamespace else "object.pair"
    with pytest.raises(shardckpt.MismatchError, match=f"{name}: .*TwoTensor in the checkpoint, and the target has no"):
        shardckpt.load({"object": target()}, run)


def test_the_object_s_own_tensor_stays_on_the_meta_device(run):
    shardckpt.save({"object": Holder({"pair": pair(1.0)})}, run)
    shardckpt.load({"object": (holder := Holder({"pair": (before := pair(5.0).to("meta"))}))}, run)
    assert before.is_meta and holder.state["pair"].b.tolist() == [2, 2]


def resume_beside_parts(run):
    def state(value, count):
        own = {f"request{count}": torch.ones(1)}
        return {"object": Holder({"moment": split(pair(value)), "queue": [torch.ones(1)] * count, "own": own})}

    count = dist.get_rank() + 1
    shardckpt.save(state(float(count), count), run)
    shardckpt.load(target := state(0.0, 0), run)
    found = target["object"].state
    return found["moment"].to_local().a.tolist(), len(found["queue"]), list(found["own"])


@pytest.mark.slow
def test_an_object_with_nothing_to_reshard_and_other_entries_on_each_rank_is_its_own(run):
    assert on_ranks(2, resume_beside_parts, run) == [([1, 1], 1, ["request1"]), ([2, 2], 2, ["request2"])]


def save_beside_parts(run):
    shardckpt.save({"object": Holder({"moment": split(pair(1.0)), "step": 7})}, run)


@pytest.mark.slow
def test_what_the_ranks_share_beside_parts_is_stored_once(run):
    on_ranks(2, save_beside_parts, run)
    assert shardckpt.read(run, keys=["object.step"]) == {"object": {"step": 7}}


def resume_where_one_rank_has_shards(run):
    def state(value):
        inner = Holder({"rate": value + dist.get_rank()})
        if dist.get_rank():
            inner.state["moment"] = shardckpt.sharded(torch.full((2,), value), shape=(2,), offset=(0,))
        return inner, {"object": Holder({"inner": inner})}

    for value in (1.0, 3.0):  # the second save finds a plan
        shardckpt.save(state(value)[1], run)
        inner, target = state(0.0)
        shardckpt.load(target, run)
        assert_same(inner.state, state(value)[0].state)


@pytest.mark.slow
def test_an_object_may_have_split_tensors_on_some_ranks_only(run):
    on_ranks(2, resume_where_one_rank_has_shards, run)


def load_from_meta(run):
    shardckpt.save({"object": Holder({"weight": split(torch.full((2,), dist.get_rank() + 1.0))})}, run)
    shardckpt.load({"object": (holder := Holder({"weight": split(torch.ones(2)).to("meta")}))}, run)
    return holder.state["weight"].to_local().tolist()


@pytest.mark.slow
def test_a_split_tensor_on_the_meta_device_is_given_with_memory(run):
    assert on_ranks(2, load_from_meta, run) == [[1, 1], [2, 2]]


class Marked(torch.Tensor):
    pass


def load_into_a_subclass(run):
    shardckpt.save({"object": Holder({"rows": rows()})}, run)
    target = rows(0).as_subclass(Marked)
    vars(target).update(vars(rows(0)))
    shardckpt.load({"object": (holder := Holder({"rows": target}))}, run)
    assert holder.state["rows"].tolist() == rows().tolist()


@pytest.mark.slow
def test_a_shard_of_a_subclass_without_parts_takes_plain_values(run):
    on_ranks(2, load_into_a_subclass, run)
