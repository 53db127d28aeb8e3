"""Writer and Reader on real ranks."""

import errno

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.files import flip, shards
from support.ranks import on_ranks
from support.runs import steps
from support.setups import Model, Torch
from support.trees import assert_same
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Shard, distribute_tensor

import shardckpt
from shardckpt.integrations.dcp import Reader, Writer
from shardckpt.shards.writing.writer import ShardWriter

pytestmark = pytest.mark.slow


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def restore(model, optimizer, reader):
    dcp.load(state := state_of(model, optimizer), storage_reader=reader)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def rows(value, count=1 << 20):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(torch.full((count,), float(value)), mesh, [Shard(0)], src_data_rank=None)


def fsdp1(seed, use_orig_params):
    torch.manual_seed(seed)
    # DCP's planner fails, with any storage, on a rank that has no rows of one of FSDP1's tensors.
    layers = torch.nn.Sequential(torch.nn.Linear(7, 11), torch.nn.Linear(11, 8))
    model = FullyShardedDataParallel(layers, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    return model, torch.optim.AdamW(model.parameters())


def save_layouts(folder):
    expected = {}
    for kind, save in (("hsdp", dcp.async_save), ("fsdp+tp", dcp.save)):
        (job := Torch(kind, 0)).train(range(2))
        outcome = save(state_of(job.model, job.optimizer), storage_writer=Writer(folder / kind, step=2))
        if save is dcp.async_save:
            outcome.result()
        expected[kind] = job.gathered()
    shardckpt.save({"model": job.model, "optimizer": job.optimizer}, folder / "native", step=2)
    for original in (False, True):
        model, optimizer = fsdp1(0, original)
        model(torch.randn(2, 7)).square().mean().backward()
        optimizer.step()
        dcp.save(state_of(model, optimizer), storage_writer=Writer(folder / f"fsdp1-{original}"))
        dcp.save(state_of(model, optimizer), checkpoint_id=folder / f"stock-{original}")
    return {**expected, "native": expected["fsdp+tp"]}


def load_layouts(folder, expected):
    for kind, state in expected.items():
        job = Torch("fsdp", 1)
        restore(job.model, job.optimizer, Reader(folder / kind))
        assert_same(job.gathered(), state)
    for original in (False, True):
        found = []
        for reader in (dcp.FileSystemReader(folder / f"stock-{original}"), Reader(folder / f"fsdp1-{original}")):
            model, optimizer = fsdp1(len(found) + 1, original)
            restore(model, optimizer, reader)
            found.append([[parameter.detach() for parameter in model.parameters()], optimizer.state_dict()])
        assert_same(*found)


def test_layouts_reshard(tmp_path):
    expected = on_ranks(4, save_layouts, tmp_path)[0]
    on_ranks(3, load_layouts, tmp_path, expected)
    assert all(shardckpt.verify(tmp_path / kind).ok for kind in expected)
    assert list(shardckpt.read(tmp_path / "hsdp")["model"]) == list(Model().state_dict())


def raised(call, *arguments, **options):
    with pytest.raises(dcp.CheckpointException) as caught:
        call(*arguments, **options)
    return [error for error, _ in caught.value.failures.values()]


def damage_on_one_rank(run):
    for step in (1, 2):
        dcp.save({"w": rows(step), "n": step}, storage_writer=(writer := Writer(run, step=step)))
    if not dist.get_rank():
        flip(shards(writer.result.path)[0])
    dist.barrier()
    dcp.load(state := {"w": rows(0), "n": 0}, storage_reader=(reader := Reader(run)))
    assert reader.step == state["n"] == 1 and (state["w"].to_local() == 1).all()
    errors = raised(dcp.load, state, storage_reader=Reader(run, step=2))
    assert [type(error) for error in errors] == [shardckpt.DamagedError] * 2


def full_disk_on_one_rank(run):
    write, spare = ShardWriter.write, run.with_name("spare")

    def refuse(self, destination, *arguments, **options):
        if dist.get_rank() and destination.folder.parent.name == run.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, destination, *arguments, **options)

    dcp.save({"w": rows(1)}, storage_writer=Writer(run, step=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardWriter, "write", refuse)
        errors = raised(dcp.save, {"w": rows(2)}, storage_writer=Writer(run, step=2))
        assert [type(error) for error in errors] == [shardckpt.NoSpaceError] * 2
        dcp.save({"w": rows(3)}, storage_writer=Writer(run, step=3, fallback=spare))
    dcp.load(state := {"w": rows(0)}, storage_reader=Reader(run, fallback=spare))
    assert (state["w"].to_local() == 3).all() and steps(run) == [1]


def mistakes(run):
    rank = dist.get_rank()
    assert "The ranks disagree" in str(raised(dcp.save, {"w": rows(1)}, storage_writer=Writer(run, step=rank))[0])
    with pytest.raises(shardckpt.UnsupportedError, match="use_collectives"):
        dcp.save({"w": rows(1)}, storage_writer=Writer(run), use_collectives=False)
    assert not run.exists()


def groups_of_one(run):
    rank, groups = dist.get_rank(), [dist.new_group([0]), dist.new_group([1])]
    for step, options in enumerate(({"process_group": groups[rank]}, {"no_dist": True})):
        dcp.save({"n": rank + step}, storage_writer=Writer(run / str(rank), step=step), **options)
        dcp.load(state := {"n": None}, storage_reader=Reader(run / str(rank)), **options)
        assert state == {"n": rank + step}


def cached_plans(run):
    for step in range(5):
        own = {f"rank{dist.get_rank()}": torch.full((1 + (step > 2) * dist.get_rank(),), step)}
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save({"a": {"w": rows(step, 4), **own}}, storage_writer=Writer(run, step=step, timeout=60), planner=planner)
        read = shardckpt.read(run)["a"]
        assert read["w"].tolist() == [step] * 4 and read["rank1"].tolist() == [step] * (1 + (step > 2))


def calls_side_by_side(run):
    state, groups = {"w": rows(1)}, [dist.new_group(backend="gloo") for _ in range(2)]
    futures = [
        dcp.async_save({"w": rows(at)}, storage_writer=Writer(run / str(at), step=1), process_group=group)
        for at, group in enumerate(groups)
    ]
    shardckpt.save(state, run / "native", timeout=60)
    for at, future in enumerate(futures):
        future.result()
        assert (shardckpt.read(run / str(at))["w"] == at).all()


def values_of_each_rank(run):
    shardckpt.save({"position": 10 + dist.get_rank()}, run)
    dcp.load(state := {"position": None}, storage_reader=Reader(run))
    assert state == {"position": 10 + dist.get_rank()}
    (error,) = raised(dcp.load, state, storage_reader=Reader(run, alone=True), no_dist=True)
    assert isinstance(error, shardckpt.MismatchError) and "belongs to one rank" in str(error)


def unlike_things_under_one_key(run):
    def state(value):
        return {"a": {"b": value} if dist.get_rank() else value, "own": {f"rank{dist.get_rank()}": value}}

    dcp.save(state(dist.get_rank() + 1), storage_writer=Writer(run))
    dcp.load(found := state(0), storage_reader=Reader(run))
    assert found == state(dist.get_rank() + 1)
    dcp.load(found := {"own": {"rank0": 0, "rank1": 0}}, storage_reader=Reader(run, alone=True), no_dist=True)
    assert found == {"own": {"rank0": 1, "rank1": 2}}


def in_turn(folder, *checks):
    for check in checks:
        check(folder / check.__name__)
        dist.barrier()


def test_failures(tmp_path):
    on_ranks(2, in_turn, tmp_path, damage_on_one_rank, full_disk_on_one_rank, mistakes)


def test_ways_to_call(tmp_path):
    on_ranks(2, in_turn, tmp_path, groups_of_one, cached_plans, calls_side_by_side)


def test_values_that_differ(tmp_path):
    on_ranks(2, in_turn, tmp_path, values_of_each_rank, unlike_things_under_one_key)


def in_a_subgroup(run):
    group = dist.new_group([1, 2])
    if rank := dist.get_rank():
        dcp.save({str(rank): rank}, storage_writer=Writer(run, timeout=60), process_group=group)
        dcp.load(state := {"1": 0, "2": 0}, storage_reader=Reader(run), process_group=group)
        return state


def test_a_subgroup_needs_no_option(run):
    assert on_ranks(3, in_a_subgroup, run) == [None, {"1": 1, "2": 2}, {"1": 1, "2": 2}]


def from_another_process(run):
    kind = AsyncCheckpointerType.PROCESS
    dcp.async_save({"w": torch.ones(3)}, storage_writer=Writer(run, step=1), async_checkpointer_type=kind).result()


def test_async_save_in_a_process_of_its_own(run):
    on_ranks(1, from_another_process, run)
    assert_same(shardckpt.read(run), {"w": torch.ones(3)})
