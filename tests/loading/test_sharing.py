"""Ranks that need the same bytes from a network read them once."""

import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.files import flip, shards
from support.ranks import on_ranks
from support.setups import build, engine_from_a_file, whole
from support.trees import assert_same
from torch import nn

import shardckpt
from shardckpt.integrations.dcp import Reader
from shardckpt.loading.sharing import relay
from shardckpt.loading.sharing.needs import circles_among, needs_of
from shardckpt.ranks.ring import Ring
from shardckpt.storage import linux
from shardckpt.storage.local import LocalFile


def as_on_a_network(block_bytes=None):
    """Returns a list that grows with the size of each read."""
    counts, read_into = [], LocalFile.read_into
    LocalFile.read_into = lambda *given: counts.append(count := read_into(*given)) or count
    linux.is_on_a_local_disk = lambda _: False
    if block_bytes:
        relay.BLOCK_BYTES, relay.SHARD_BYTES, relay.FEWEST_BYTES = block_bytes, block_bytes, 0
    return counts


def layers(seed, width=1000):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(5 * width, width), *(nn.Linear(width, width) for _ in range(7)))


def trained(kind, seed):
    model = layers(seed)
    if kind == "hsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "parts")))
    optimizer = torch.optim.AdamW(model.parameters())
    if kind.startswith("zero"):
        zero = {"stage": int(kind[4]), "reduce_bucket_size": 1 << 20, "allgather_bucket_size": 1 << 20}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "bf16": {"enabled": "bf16" in kind}}
        engine = engine_from_a_file(config, model=model, optimizer=optimizer)
        engine.backward(engine(torch.tensor([1])).sum())
        engine.step()
        return engine, model
    wrapped = model if kind == "hsdp" else nn.parallel.DistributedDataParallel(model)
    wrapped(torch.tensor([1])).sum().backward()
    optimizer.step()
    return {"model": wrapped, "optimizer": optimizer}, model


def fetched_by_a_load(run, kind, call):
    (saved, source), (target, model) = trained(kind, 0), trained(kind, 1)
    shardckpt.save(saved, run, step=1)
    counts = as_on_a_network()
    call(target, run)
    assert_same(list(map(whole, model.parameters())), list(map(whole, source.parameters())))
    return sum(counts)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, call",
    [("ddp", shardckpt.load), *((kind, shardckpt.resume) for kind in ("ddp", "hsdp", "zero1", "zero2+bf16"))],
)
def test_four_ranks_fetch_little_more_than_the_checkpoint(run, kind, call):
    fetched = sum(on_ranks(4, fetched_by_a_load, run, kind, call))
    assert fetched / shardckpt.checkpoints(run)[0].size < 1.25


def through_dcp(run):
    shardckpt.save(layers(0), run)
    counts, model = as_on_a_network(), layers(1)
    dcp.load({"model": model.state_dict()}, storage_reader=Reader(run))
    assert_same(model.state_dict(), layers(0).state_dict())
    return sum(counts)


def test_so_do_those_of_dcp(run):
    assert sum(on_ranks(3, through_dcp, run)) / shardckpt.checkpoints(run)[0].size < 1.25


def resumes_exactly(run, kind):
    as_on_a_network(block_bytes=256)
    (unbroken := build(kind, 0)).train([0, 1])
    shardckpt.save(unbroken.target, run, step=2)
    assert shardckpt.resume((resumed := build(kind, 1)).target, run) == 2
    assert_same(resumed.gathered(), unbroken.gathered())
    assert resumed.train([2, 3]) == unbroken.train([2, 3])


@pytest.mark.parametrize(
    "world, kind",
    [(2, "ddp"), (5, "ddp"), (4, "hsdp"), (4, "fsdp+tp"), (2, "tp")]
    + [pytest.param(3, kind, marks=pytest.mark.slow) for kind in ("zero0", "zero2", "zero2+bf16", "zero3+bf16")],
)
def test_training_goes_on_exactly(run, world, kind):
    on_ranks(world, resumes_exactly, run, kind)


def into_other_dtypes_and_strides(run):
    as_on_a_network(block_bytes=1024)
    rank, saved = dist.get_rank(), {"a": torch.arange(3000.0).view(50, 60), "flags": torch.arange(7) > 3}
    shardckpt.save({**saved, "own": shardckpt.per_rank(torch.full((900,), rank)), "new": [torch.ones(999)]}, run)
    a = (torch.zeros(50, 60), torch.zeros(60, 50).t(), torch.zeros(50, 60, dtype=torch.float64))[rank]
    own = torch.zeros(900, dtype=torch.int64)
    target = {"a": a, "flags": torch.zeros(7, dtype=torch.bool), "own": shardckpt.per_rank(own), "new": []}
    shardckpt.load(target, run)
    return a.equal(saved["a"].to(a)), target["flags"].equal(saved["flags"]), own.eq(rank).all(), target["new"][0].all()


def test_each_rank_gets_what_it_asks_for(run):
    assert all(map(all, on_ranks(3, into_other_dtypes_and_strides, run)))


def test_circles_are_of_exactly_the_ranks_that_need_a_tensor():
    needs = [{"whole": [1, 2, 3], "first half": [4]}, {"whole": [1, 2]}, {"whole": [1, 9], "first half": [4]}]
    assert [(each.ranks, each.needs) for each in circles_among(list(map(needs_of, needs)))] == [
        ((0, 1), needs_of({"whole": [2]})),
        ((0, 1, 2), needs_of({"whole": [1]})),
        ((0, 2), {"first half": b""}),
    ]


def loaded_despite(run, trouble):
    as_on_a_network(block_bytes=4096)
    paths = [shardckpt.save(layers(step, 40), run, step=step).path for step in (1, 2)]
    if dist.get_rank() == 2:
        trouble(paths)
    dist.barrier()
    try:
        step = shardckpt.load(model := layers(0, 40), run, timeout=6).step
    except shardckpt.ShardckptError as error:
        step, said = 0, f"{type(error).__name__}: {error}"
    assert_same(model.state_dict(), layers(step, 40).state_dict())
    return step or said


def damage(which, paths):
    for file in (file for path in paths[which:] for file in shards(path)):
        flip(file)


def cannot_connect(_):
    def refuse(*_):
        raise RuntimeError("no route")

    Ring.__init__ = refuse


def spoils_what_it_sends(_):
    def pass_on(ring, to_next, from_previous, real=Ring.pass_on):
        real(ring, to_next and memoryview(bytearray(len(to_next))), from_previous)

    Ring.pass_on = pass_on


def dies_while_reading(_):
    relay.Relay.__init__ = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_damage_in_one_rank_s_share_sends_all_back_or_changes_none(tmp_path):
    assert on_ranks(3, loaded_despite, tmp_path / "one", partial(damage, 1)) == [1, 1, 1]
    assert all("DamagedError" in said for said in on_ranks(3, loaded_despite, tmp_path / "both", partial(damage, 0)))


@pytest.mark.slow
@pytest.mark.parametrize("trouble", [cannot_connect, spoils_what_it_sends])
def test_where_passing_fails_each_rank_reads_all(run, trouble):
    assert on_ranks(3, loaded_despite, run, trouble) == [2, 2, 2]


@pytest.mark.slow
def test_a_dead_rank_is_named(run):
    assert all("for rank 2" in said for said in on_ranks(3, loaded_despite, run, dies_while_reading, dying=[2])[:2])
