"""A load that raises leaves its target as it was."""

import copy
import dataclasses
import os
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.files import flip, shards
from support.memory_bucket import MemoryBucket
from support.ranks import on_ranks
from support.setups import DeepSpeed
from support.trees import assert_same, blank, state_dicts, tensors, training_state
from torch import nn

import shardckpt
from shardckpt.host import machine
from shardckpt.shards.reading import kept
from shardckpt.storage.local import LocalFile


@pytest.fixture(params=["held", "read twice"])
def either_way(request, monkeypatch, small_shards):
    if request.param == "read twice":
        monkeypatch.setattr(kept, "HELD_FROM_A_LOCAL_DISK", 0)


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_into = [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda *given: counts.append(count := read_into(*given)) or count)
    return counts


@pytest.mark.parametrize("compress", [False, True])
def test_damage_in_any_shard_changes_nothing(run, either_way, compress):
    for shard in shards(shardckpt.save(tensors(0, 5), run, compress=compress).path):
        flip(shard)
        with pytest.raises(shardckpt.DamagedError) as raised:
            shardckpt.load(target := tensors(1, 5), run)
        assert_same(target, tensors(1, 5))
        assert "overwritten" not in str(raised.value)
        flip(shard)
        for note in shard.parent.glob("damaged"):
            note.unlink()
    shardckpt.load(target, run)
    assert_same(target, tensors(0, 5))


def test_a_fallback_keeps_nothing_of_the_damaged_checkpoint(run, either_way):
    shardckpt.save({"t0": torch.ones(50_000)}, run, step=1)
    flip(shards(shardckpt.save(tensors(2), run, step=2).path)[0])
    assert shardckpt.load(target := tensors(0), run, strict=False).step == 1
    assert_same(target, {**tensors(0), "t0": torch.ones(50_000)})


def test_a_checkpoint_that_is_deleted_once_it_has_been_checked_still_loads(run, either_way):
    def prune(done, total):
        if done == total:
            shutil.rmtree(run)

    shardckpt.save(tensors(0, 5), run)
    open_before = len(os.listdir("/dev/fd"))
    shardckpt.load(target := tensors(1, 5), run, progress=prune)
    assert_same(target, tensors(0, 5))
    assert not run.exists() and len(os.listdir("/dev/fd")) == open_before


def test_a_checkpoint_that_is_deleted_while_it_is_checked_changes_nothing(run, either_way, one_writer, monkeypatch):
    for module in ("kept", "reader"):  # or all files might be open before the first is read
        monkeypatch.setattr(f"shardckpt.shards.reading.{module}.FEWEST_UNCACHED_THREADS", 1)
    shardckpt.save(tensors(0, 5), run)
    with pytest.raises(shardckpt.ShardckptError):
        shardckpt.load(target := tensors(1, 5), run, progress=lambda *_: shutil.rmtree(run, ignore_errors=True))
    assert_same(target, tensors(1, 5))


@pytest.mark.parametrize("budget, readings", [(1 << 30, 1), (0, 2)])
def test_a_bucket_is_read_once_where_the_memory_budget_allows(either_way, monkeypatch, budget, readings):
    bucket, requests = MemoryBucket(), []
    shardckpt.save(tensors(0, 5), bucket / "run")
    bucket.before = lambda request, key: requests.append(key) if request == "get" and "safetensors" in key else None
    shardckpt.load(tensors(1, 5), bucket / "run", check_first=False)
    once = len(requests)
    monkeypatch.setattr(machine, "memory_budget", lambda: budget)
    shardckpt.load(target := tensors(1, 5), bucket / "run")
    assert_same(target, tensors(0, 5))
    assert len(requests) - once == readings * once


def test_what_has_nothing_to_lose_is_read_once(run, monkeypatch, bytes_read):
    def readings(call, target, **options):
        bytes_read.clear()
        call(target, run, **options)
        return round(sum(bytes_read) / 8_000_000)

    monkeypatch.setattr(kept, "HELD_FROM_A_LOCAL_DISK", 0)
    shardckpt.save(state := tensors(0, 2, 1_000_000), run, step=1)
    assert readings(shardckpt.load, blank(state)) == 2
    assert readings(shardckpt.resume, blank(state), check_first=True) == 2
    assert readings(shardckpt.load, blank(state), check_first=False) == 1
    assert readings(shardckpt.resume, blank(state)) == 1
    assert readings(shardckpt.load, dict.fromkeys(state)) == 1
    assert readings(shardckpt.load, {name: each.to("meta") for name, each in state.items()}) == 1


class Migrating(nn.Linear):
    """It takes an old name, and keeps notes as it does."""

    def __init__(self, width=4):
        super().__init__(4, width)
        self.loads, self.notes = 0, []

    def _load_from_state_dict(self, state, prefix, *rest):
        self.loads += 1
        self.notes.append("loaded")
        if f"{prefix}kernel" in state:
            state[f"{prefix}weight"] = state.pop(f"{prefix}kernel")
        super()._load_from_state_dict(state, prefix, *rest)


class Refusing:
    def __init__(self, version):
        self.version, self.seen = version, {"tokens": torch.tensor(version)}

    def state_dict(self):
        return {"version": self.version, "seen": self.seen}

    def load_state_dict(self, state):
        self.seen["tokens"].copy_(state["seen"]["tokens"])
        if state["version"] != self.version:
            raise ValueError("another version")


@dataclasses.dataclass
class Progress:
    best: float
    counts: np.ndarray


def job(seed, **more):
    state = training_state(seed, steps=seed)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(state["optimizer"], 0.5 + seed / 10)
    scheduler.step()
    plain = {"epoch": seed, "losses": [seed] * seed, "progress": Progress(seed, np.full(3, seed))}
    return {**state, "scheduler": scheduler, "generator": torch.Generator().manual_seed(seed), **plain, **more}


def contents_of(state):
    objects = {name: each for name, each in state.items() if hasattr(each, "state_dict")}
    plain = {"epoch": state["epoch"], "losses": state["losses"], "progress": vars(state["progress"])}
    return {**state_dicts(objects), **copy.deepcopy(plain), "generator": state["generator"].get_state()}


def assert_refused_and_unchanged(target, run):
    before, held = contents_of(target), dict(target)
    with pytest.raises(shardckpt.MismatchError, match="Nothing was changed"):
        shardckpt.load(target, run)
    assert_same(contents_of(target), before)
    assert all(target[name] is each for name, each in held.items())


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("budget", [1 << 30, 0])
@pytest.mark.parametrize(
    "head",
    [
        {"kernel": torch.ones(4, 4)},
        {"weight": torch.ones(4, 4), "bias": torch.ones(4), "gain": torch.ones(4)},
        {"weight": torch.ones(5, 4), "bias": torch.ones(4)},
    ],
    ids=["missing", "unexpected", "misshapen"],
)
def test_a_mismatch_that_only_a_load_hook_shows_changes_nothing(run, monkeypatch, head, budget, steps):
    shardckpt.save(job(2, head=head), run)
    monkeypatch.setattr(machine, "memory_budget", lambda: budget)
    assert_refused_and_unchanged(target := job(steps, head=Migrating()), run)
    assert (target["head"].loads, target["head"].notes) == (0, [])


def test_a_load_hook_runs_once(run):
    shardckpt.save({"head": {"kernel": torch.ones(4, 4), "bias": torch.ones(4)}}, run)
    shardckpt.load({"head": (head := Migrating())}, run)
    assert head.loads == 1 and head.weight.eq(1).all()


def test_an_object_that_refuses_its_state_changes_nothing(run):
    shardckpt.save(job(2, own=Refusing(2)), run)
    assert_refused_and_unchanged(job(1, own=Refusing(1)), run)


def test_another_kind_of_scheduler_that_raises_changes_nothing(run):
    shardckpt.save(job(2), run)
    target = job(1)
    target["scheduler"] = torch.optim.lr_scheduler.LambdaLR(target["optimizer"], lambda step: 1)
    assert_refused_and_unchanged(target, run)


def test_meta_and_lazy_layers_stay_without_values(run):
    shardckpt.save({"empty": nn.Linear(2, 2), "lazy": nn.Linear(2, 2), "own": Refusing(2)}, run)
    target = {"empty": nn.Linear(2, 2, device="meta"), "lazy": nn.LazyLinear(2), "own": Refusing(1)}
    with pytest.raises(shardckpt.MismatchError, match="Nothing was changed"):
        shardckpt.load(target, run)
    assert target["empty"].weight.is_meta and target["lazy"].has_uninitialized_params()
    assert target["lazy"](torch.ones(1, 7)).shape == (1, 2)


def refused_on_the_last_rank(run, how):
    from torch.distributed.fsdp import fully_shard

    def sharded(seed, version):
        torch.manual_seed(seed)
        return {"model": fully_shard(nn.Linear(64, 64)), **({"own": Refusing(version)} if dist.get_rank() else {})}

    path = shardckpt.save(sharded(0, 1), run).path
    if how == "damage" and not dist.get_rank():
        flip(shards(path)[0])
    dist.barrier()
    before = (target := sharded(1, 1 if how == "damage" else 2))["model"].weight.to_local().clone()
    with pytest.raises(shardckpt.ShardckptError) as raised:
        shardckpt.load(target, run)
    return torch.equal(target["model"].weight.to_local(), before) and "overwritten" not in str(raised.value)


@pytest.mark.parametrize("how", ["damage", "refusal"])
def test_what_stops_one_rank_changes_no_other(run, how):
    assert on_ranks(2, refused_on_the_last_rank, run, how) == [True, True]


def test_a_chain_of_schedulers_that_raises_changes_nothing(run):
    def with_a_chain(seed, length):
        parts = [torch.optim.lr_scheduler.ConstantLR((state := job(seed))["optimizer"])]
        parts += [torch.optim.lr_scheduler.ConstantLR(state["optimizer"]) for _ in range(length - 1)]
        return {**state, "scheduler": torch.optim.lr_scheduler.ChainedScheduler(parts)}

    shardckpt.save(with_a_chain(2, 3), run)
    assert_refused_and_unchanged(with_a_chain(1, 2), run)


def refused_beside_zero3(run):
    def beside(setup, version):
        return {"engine": setup.engine, **({"own": Refusing(version)} if dist.get_rank() else {})}

    saved, ours, twin = (
        DeepSpeed("zero3", seed, zero={"stage3_param_persistence_threshold": 10**5}) for seed in (0, 1, 1)
    )
    shardckpt.save(beside(saved, 1), run)
    with pytest.raises(shardckpt.ShardckptError):
        shardckpt.load(beside(ours, 2), run)
    assert ours.train([0, 1]) == twin.train([0, 1])

    shardckpt.save({"model": nn.Linear(2, 2)}, run / "plain", step=1)
    with pytest.raises(shardckpt.UnsupportedError, match="ZeRO-3"):
        shardckpt.resume({"model": {"weight": torch.empty(0), "bias": torch.empty(0)}}, run / "plain")


@pytest.mark.slow
def test_one_rank_s_refusal_leaves_the_gathered_weights_of_zero3_alone(run):
    on_ranks(2, refused_beside_zero3, run)
