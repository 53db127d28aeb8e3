"""Ranks that fail, lag or disagree; declared shards; per-rank state; preemption."""

import os
import resource
import signal
import time

import pytest
import torch
import torch.distributed as dist
from support.files import flip, shards
from support.rank_states import failure_of, load_mixed, rows, save_mixed
from support.ranks import on_ranks
from support.trees import assert_same, blank, tensors
from torch import nn

import shardckpt
from shardckpt.loading.plan.collectives import Collectives
from shardckpt.storage.local import LocalStorage


def one_rank_fails(run, how, culprit):
    state = {"rows": rows()}
    shardckpt.save(state, run, step=1)
    options = {"step": 2, "timeout": 3}
    if dist.get_rank() == culprit:
        if how == "never calls":
            return None
        if how == "unsupported":
            state["odd"] = object()
        elif how == "other step":
            options["step"] = 3
        else:
            act = {"raises": lambda: 1 / 0, "dies": lambda: os._exit(1), "stalls": lambda: time.sleep(5)}[how]
            options["progress"] = lambda *_: act()
    return failure_of(shardckpt.save, state, run, **options)


@pytest.mark.slow
@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("how", ["raises", "dies", "stalls", "never calls", "unsupported", "other step"])
def test_the_others_name_the_rank_that_failed_and_nothing_is_committed(run, how, culprit):
    outcomes = on_ranks(3, one_rank_fails, run, how, culprit, dying=[culprit] if how == "dies" else [])
    del outcomes[culprit]
    for kind, message, _ in outcomes:
        assert issubclass(kind, shardckpt.ShardckptError) and f"rank {culprit}" in message.lower()
    assert [each.step for each in shardckpt.checkpoints(run) if each.status != "incomplete"] == [1]


def crash_on_rank(rank):
    return dist.get_rank() != rank or os._exit(3)


def test_a_crashed_rank_fails_the_test_that_started_it():
    with pytest.raises(AssertionError, match="rank 1 died with exit code 3"):
        on_ranks(2, crash_on_rank, 1)


def abort():
    os.write(2, b"free(): invalid pointer\n")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def test_the_failure_shows_why_and_where_a_rank_aborted():
    with pytest.raises(AssertionError, match=r"(?s)exit code -6.*invalid pointer.*test_ranks.py.* in abort"):
        on_ranks(0, abort)


def gather_in_bursts():
    gathered = [[[torch.zeros(1)]] for _ in range(200)]
    for _ in range(200):
        for work in [dist.group.WORLD.allgather_coalesced(each, [torch.ones(1)]) for each in gathered]:
            work.wait()
    return sum(each[0][0].item() for each in gathered)


@pytest.mark.slow
def test_many_gathers_do_not_crash_a_rank():
    assert on_ranks(1, gather_in_bursts) == [200]


def save_after_a_failure(run):
    assert failure_of(shardckpt.save, {"x": object() if dist.get_rank() else 1}, run, step=1)
    if dist.get_rank() == 0:
        assert failure_of(shardckpt.save, {"x": 1}, run, step=1, timeout=0.3)
    dist.barrier()
    return shardckpt.save({"rows": rows()}, run, step=2).step


def test_the_job_can_save_again_after_a_failure(run):
    assert on_ranks(2, save_after_a_failure, run) == [2, 2]


def first_rank_fails_before_a_collective(run):
    shardckpt.save({"rows": rows(1)}, run, step=1)
    if dist.get_rank():
        Collectives.run = lambda *_: dist.barrier()
        return shardckpt.load({"rows": rows(0)}, run).step
    Collectives.run = lambda *_: 1 / 0
    _, message, _ = failure_of(shardckpt.load, {"rows": rows(0)}, run)
    dist.barrier()
    return message


@pytest.mark.slow
def test_an_error_at_the_end_of_a_load_is_raised_while_the_others_wait_in_a_collective(run):
    message, step = on_ranks(2, first_rank_fails_before_a_collective, run)
    assert "ZeroDivisionError" in message and step == 1


def lagging_rank(run):
    for step in (1, 2):
        shardckpt.save({"rows": rows(step)}, run, step=step)
    if dist.get_rank() == 1:
        visible_at, stat = time.monotonic() + 1, LocalStorage.stat

        def late(self, path):
            if "step-00000002" in path and time.monotonic() < visible_at:
                raise FileNotFoundError(2, "not yet", path)
            return stat(self, path)

        LocalStorage.stat = late
    target = {"rows": rows(0)}
    return shardckpt.resume(target, run), target["rows"].unique().item()


def test_a_rank_that_sees_the_newest_checkpoint_late_loads_it_too(run):
    assert on_ranks(2, lagging_rank, run) == [(2, 2.0)] * 2


def on_local_disks(root):
    shardckpt.resume({"rows": rows()}, root / "none")  # connects to the store, which can outlast the timeout below
    return failure_of(shardckpt.save, {"rows": rows()}, root / f"disk{dist.get_rank()}", step=1, timeout=4)


def test_disks_that_are_not_shared_are_refused_at_the_first_save(tmp_path):
    assert all("shared filesystem" in message for _, message, _ in on_ranks(2, on_local_disks, tmp_path))
    assert not list(tmp_path.rglob("manifest"))


def falls_back_together(run):
    folders = [shardckpt.save({"rows": rows(step)}, run, step=step).path for step in (1, 2)]
    if dist.get_rank() == 0:
        flip(shards(folders[1])[0])
    dist.barrier()
    target = {"rows": rows(0)}
    return shardckpt.resume(target, run), target["rows"].unique().item()


def test_damage_that_one_rank_meets_makes_all_fall_back(run):
    assert on_ranks(3, falls_back_together, run) == [(1, 1.0)] * 3


def preempted(run):
    with shardckpt.Preemption() as preemption:
        for step in range(1, 100):
            if step == 4 and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            dist.barrier()
            if preemption.requested():
                shardckpt.save({"rows": rows()}, run, step=step)
                return step


def test_sigterm_to_one_rank_gives_one_checkpoint_of_one_step(run):
    assert on_ranks(3, preempted, run) == [4, 4, 4]
    assert [each.step for each in shardckpt.checkpoints(run)] == [4]


def experts(run):
    torch.manual_seed(dist.get_rank())
    model = nn.Linear(3, 3, bias=False)
    shardckpt.per_rank(model.weight)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3)).sum().backward()
    optimizer.step()
    shardckpt.save({"model": model, "optimizer": optimizer}, run)
    other = nn.Linear(3, 3, bias=False)
    target = {"model": other, "optimizer": torch.optim.Adam(other.parameters())}
    shardckpt.load(target, run)
    assert_same(target["optimizer"].state_dict(), optimizer.state_dict())
    assert_same(other.weight, model.weight)
    return model.weight.detach()


def test_marked_parameters_and_their_state_are_each_rank_s_own(run):
    weights = on_ranks(2, experts, run)
    assert_same(shardckpt.read(run)["model"]["weight"], dict(enumerate(weights)))
    assert_same(shardckpt.read(run, rank=1)["model"]["weight"], weights[1])


def test_per_rank_state_needs_the_same_world_size_or_a_skip(run):
    draws = on_ranks(2, save_mixed, run)
    assert on_ranks(2, load_mixed, run, []) == [(0, draws[0]), (10, draws[1])]
    assert all("skip=['position']" in message for message in on_ranks(3, load_mixed, run, []))
    untouched = torch.rand(1, generator=torch.Generator().manual_seed(99)).item()
    assert on_ranks(3, load_mixed, run, ["position"]) == [(None, untouched)] * 3


def overlapping(run):
    return failure_of(shardckpt.save, {"t": shardckpt.sharded(torch.ones(3), shape=[4], offset=[dist.get_rank()])}, run)


def test_boxes_that_overlap_are_refused(run):
    assert all("exactly once" in message for _, message, _ in on_ranks(2, overlapping, run))
    assert not run.exists()


def stage(names, seed):
    layers = nn.ModuleDict()
    for name in names:
        torch.manual_seed(seed + ord(name))
        layers[name] = nn.Linear(3, 3)
    optimizer = torch.optim.AdamW(layers.parameters(), lr=0.1)
    sum(parameter.square().sum() for parameter in layers.parameters()).backward()
    optimizer.step()
    return {"model": layers, "optimizer": optimizer}


def pipeline(run, split, saving):
    names = split[dist.get_rank()]
    state = stage(names, 0 if saving else 1)
    (shardckpt.save if saving else shardckpt.load)(state, run)
    assert_same(*({key: item.state_dict() for key, item in side.items()} for side in (state, stage(names, 0))))
    return True


def test_pipeline_stages_load_at_another_split(run):
    on_ranks(2, pipeline, run, ["ab", "c"], True)
    for split in (["a", "b", "c"], ["a", "bc"], ["abc"]):
        assert all(on_ranks(len(split), pipeline, run, split, False))


def replicated(run):
    result = shardckpt.save(tensors(0, count=6, elements=300_000), run)
    target = blank(tensors(0, count=6, elements=300_000))
    shardckpt.load(target, run)
    assert_same(target, tensors(0, count=6, elements=300_000))
    return result


def test_replicated_data_is_written_once_and_spread_over_its_holders(run):
    first, *others = on_ranks(3, replicated, run)
    assert others == [first] * 2 and first.bytes_written < 1.02 * 6 * 1_200_000
    assert [file.stat().st_size // 1_200_000 for file in shards(first.path)] == [2, 2, 2]


def alone_and_in_groups(root):
    rank = dist.get_rank()
    group = [dist.new_group([0, 2]), dist.new_group([1])][rank % 2]
    if rank == 1:
        shardckpt.save({"by": rank}, root / "alone", alone=True)
    shardckpt.save({"by": rank}, root / f"group{rank % 2}", group=group)


def test_alone_and_group(tmp_path):
    on_ranks(3, alone_and_in_groups, tmp_path)
    found = [shardckpt.read(tmp_path / name)["by"] for name in ("alone", "group0", "group1")]
    assert found == [1, {0: 0, 1: 2}, 1]


def without_collectives(run):
    """Under NCCL a CPU tensor cannot be sent, and no thread but the training one may use the group."""
    part = rows()
    for name in ("allreduce", "allgather", "broadcast", "barrier", "gather", "scatter", "send", "recv"):
        setattr(dist.ProcessGroup, name, None)
    shardckpt.save_async({"rows": part}, run, step=1).result()
    return shardckpt.resume({"rows": part}, run)


def test_no_collective_is_ever_used(run):
    assert on_ranks(2, without_collectives, run) == [1, 1]


def training_goes_on(run):
    state = {"rows": rows(0)}
    for step in range(1, 6):
        state["rows"].fill_(step)
        shardckpt.save_async(state, run, step=step)
        state["rows"].fill_(-1)
        for _ in range(20):
            dist.all_reduce(torch.ones(3))
    shardckpt.wait()


def test_background_saves_run_beside_the_job_s_collectives(run):
    on_ranks(3, training_goes_on, run)
    assert [shardckpt.read(run, step=step)["rows"].unique().item() for step in range(1, 6)] == [1, 2, 3, 4, 5]


def store_size_after(run, saves):
    for step in range(saves):
        shardckpt.save({"rows": rows()}, run, step=step, keep=1)
    dist.barrier()
    return dist.distributed_c10d._get_default_store().num_keys()


def test_saves_leave_nothing_behind_in_the_job_s_store(tmp_path):
    assert on_ranks(2, store_size_after, tmp_path / "a", 1) == on_ranks(2, store_size_after, tmp_path / "b", 10)


def own_state():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return {"data": StatefulDataLoader(range(8)), "expert": shardckpt.per_rank(torch.ones(2))}


def load_own_state(run):
    return failure_of(shardckpt.load, own_state(), run)[1]


def test_one_rank_s_own_state_does_not_pass_for_that_of_many(run):
    pytest.importorskip("torchdata")
    shardckpt.save(own_state(), run)
    for message in on_ranks(2, load_own_state, run):
        assert "skip=['data']" in message and "skip=['expert']" in message
