"""NodeLocal on real processes, with a folder for each imitated machine."""

import os
import shutil
import signal
import time
from itertools import combinations

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import mounts
from support.files import flip, shards
from support.machines import (
    agreed,
    blank,
    holders,
    job,
    listed,
    poured,
    refusal,
    resume,
    save,
    state,
    step_in,
    whole,
)
from support.ranks import on_ranks
from support.setups import build
from support.trees import assert_same
from typer.testing import CliRunner

import shardckpt
from shardckpt import NodeLocal
from shardckpt.cli.main import app
from shardckpt.integrations.dcp import Reader, Writer
from shardckpt.ranks.link import Link, Pair


def saved(root, layout, *steps, **options):
    results = job(root, layout, save, *steps, **options)
    assert all(isinstance(each, list) for each in results), results
    return results[0]


@pytest.mark.parametrize("layout, copies", [("abc", 2), ("abcab", 2), ("aabcd", 3), ("ab", 3), ("abc", 1)])
def test_M1_every_shard_has_its_copies_and_the_folders_pour_into_a_checkpoint(tmp_path, layout, copies):
    saved(tmp_path, layout, 1, copies=copies)
    machines = sorted(set(layout))
    assert {len(each) for each in holders(tmp_path, 1).values()} == {min(copies, len(machines))}
    for machine in machines:
        assert len(list((tmp_path / machine).glob("*/*.index"))) == len(layout)
        assert os.listdir(tmp_path / machine) == ["step-00000001"]
    for left in combinations(machines, max(1, len(machines) - copies + 1)):
        together = poured(tmp_path, left)
        assert_same(shardckpt.read(together), whole(1))
        assert shardckpt.verify(together).ok and shardckpt.checkpoints(together)[0].status == "committed"
        shutil.rmtree(together)


def test_one_process_and_one_shared_folder_have_an_ordinary_run(tmp_path):
    save(local := NodeLocal(tmp_path / "one"), 1, 2, keep=1)
    assert resume(local) == 2 and listed(local) == [(2, "committed")] and resume(NodeLocal(tmp_path / "new")) == 0
    saved(tmp_path, "aa", 3)
    assert_same(shardckpt.read(tmp_path / "a"), whole(3))
    assert shardckpt.checkpoints(tmp_path / "a")[0].part is None


def resume_and_go_on(local):
    step = resume(local)
    shardckpt.load(tree := blank(), local)
    shardckpt.save_async(state(step + 1), local, step=step + 1, keep=1).result()
    return step, step_in(tree), listed(local)


@pytest.mark.parametrize("later", ["cdb", "ba", "dccaa"])
def test_a_resume_on_other_ranks_with_a_machine_lost_and_then_all_copies_again(tmp_path, later):
    saved(tmp_path, "aabc", 1)
    assert agreed(tmp_path, later, resume_and_go_on) == (1, 1, [(2, "committed")])
    assert {len(each) for each in holders(tmp_path, 2).values()} == {2}


def test_M2_remains_are_no_new_run_and_come_to_no_harm(tmp_path):
    saved(tmp_path, "abc", 1)
    message = refusal(shardckpt.DamagedError, tmp_path, "dae", resume)
    assert "only part 1 of 3" in message and "shards are missing" in message and "3 on " in message
    assert agreed(tmp_path, "ad", listed) == [(1, "part")]
    assert agreed(tmp_path, "ca", resume) == 1 and not list(tmp_path.glob("*/*/damaged"))


def test_it_takes_the_newest_that_the_machines_can_complete(tmp_path):
    saved(tmp_path, "abc", 1)
    saved(tmp_path, "ade", 2)
    assert [agreed(tmp_path, layout, resume) for layout in ("ab", "bde")] == [1, 2]


def test_M3_two_jobs_checkpoints_under_one_name_stay_apart(tmp_path):
    def as_step_2(layout, value):
        job(tmp_path, layout, save_as, 2, value)

    saved(tmp_path, "abcdef", 1)
    as_step_2("abc", 20)
    as_step_2("def", 30)
    assert agreed(tmp_path, "abd", value_of_the_newest) == 20  # the newer has only one part here
    assert agreed(tmp_path, "abde", value_of_the_newest) == 30
    saved(tmp_path, "abde", 2, keep=1)
    assert agreed(tmp_path, "abde", listed) == [(2, "committed")]
    assert all(len(os.listdir(tmp_path / machine)) == 1 for machine in "abde")


def save_as(local, step, value):
    shardckpt.save(state(value), local, step=step)


def value_of_the_newest(local):
    shardckpt.load(tree := blank(), local)
    return step_in(tree)


def test_M4_a_part_never_counts_and_goes_once_it_is_old(tmp_path):
    saved(tmp_path, "abc", 1, 2)
    assert shardckpt.prune(tmp_path / "a", keep=1) == []
    saved(tmp_path, "ade", 3, keep=2)
    assert agreed(tmp_path, "ade", listed) == [(1, "part"), (2, "part"), (3, "committed")]
    saved(tmp_path, "ade", 4, keep=2)
    assert agreed(tmp_path, "ade", listed) == [(3, "committed"), (4, "committed")]


def keep_and_pin(local):
    for step, loss in enumerate([5, 1, 4, 3, 2, 6], 1):
        shardckpt.save(
            state(step), local, step=step, keep=1, keep_best="min:loss", metrics={"loss": loss}, pin=step == 1
        )
        if step == 3:
            shardckpt.pin(local, label="nice")
    before = listed(local), resume(local, step="min:loss"), resume(local, step="nice")
    shardckpt.unpin(local, step=1)
    save(local, 7, keep=1)
    return *before, listed(local)


def test_retention_and_pins_reach_every_machine(tmp_path):
    before, best, nice, after = agreed(tmp_path, "abc", keep_and_pin)
    assert ([step for step, _ in before], best, nice, after) == (
        [1, 2, 3, 6],
        2,
        3,
        [(3, "committed"), (7, "committed")],
    )
    assert {tuple(sorted(os.listdir(tmp_path / machine))) for machine in "abc"} == {("step-00000003", "step-00000007")}


def bytes_sent_by_each_save(local, compress):
    sent, send = [], Link.send

    def counting(link, message, bulk=None, *arguments, **options):
        sent.append(len(bulk or b""))
        send(link, message, bulk, *arguments, **options)

    Link.send = counting
    totals = []
    for step, value in ((1, 1), (2, 1), (3, 3)):
        sent.clear()
        result = shardckpt.save(state(value), local, step=step, compress=compress)
        totals.append(sum(sent))
    return totals, result.bytes_reused, resume(local)


@pytest.mark.parametrize("compress", [False, True])
def test_an_unchanged_shard_is_not_sent_again(tmp_path, compress):
    for (first, same, changed), reused, step in job(tmp_path, "abc", bytes_sent_by_each_save, compress):
        assert same == 0 < changed < first and reused > 0 and step == 3


def test_ls_and_verify_on_one_machine(tmp_path):
    saved(tmp_path, "abc", 1)
    for command in ("ls", "verify"):
        result = CliRunner().invoke(app, [command, str(tmp_path / "b")])
        assert result.exit_code == 0 and "part 2 of 3" in result.output
    with pytest.raises(shardckpt.DamagedError, match="NodeLocal"):
        shardckpt.read(tmp_path / "b")
    with pytest.raises(shardckpt.DamagedError, match="only part 2 of 3"):
        shardckpt.copy(tmp_path / "b", tmp_path / "copy")
    assert shardckpt.checkpoints(tmp_path / "b")[0].status == "part"

    flip(shards(tmp_path / "a/step-00000001")[0])
    shards(tmp_path / "b/step-00000001")[0].unlink()
    assert [shardckpt.verify(tmp_path / machine).ok for machine in "abc"] == [False, False, True]


def loaded_both_ways(local):
    return resume(local), value_of_the_newest(local)


@pytest.mark.parametrize("harm", [flip, lambda file: os.truncate(file, 10), os.unlink], ids=["flip", "cut", "gone"])
def test_M5_one_damaged_copy_of_any_file_is_passed_over(tmp_path, harm):
    saved(tmp_path, "abc", 1, 2, reuse=False)
    for position, (name, machines) in enumerate(holders(tmp_path, 2).items()):
        harm(tmp_path / machines[position % 2] / "step-00000002" / name)
    for file in (*(tmp_path / "b").glob("*2/*.index"), tmp_path / "a/step-00000002/manifest"):
        harm(file)
    assert agreed(tmp_path, "abc", loaded_both_ways) == (2, 2)


def test_both_copies_may_be_damaged_in_different_chunks_but_not_in_the_same(tmp_path):
    saved(tmp_path, "abc", 1, 2, reuse=False)
    name, machines = max(
        holders(tmp_path, 2).items(), key=lambda each: next(tmp_path.glob(f"*/*2/{each[0]}")).stat().st_size
    )
    first, second = (tmp_path / machine / "step-00000002" / name for machine in machines)
    flip(first, -1)
    flip(second, 5000)
    assert agreed(tmp_path, "abc", loaded_both_ways) == (2, 2)
    flip(second, -1)
    assert agreed(tmp_path, "abc", loaded_both_ways) == (1, 1)


def with_a_bad_network(local, every):
    """Each rank flips a bit in every so many of the messages that are longer than their heads."""
    count, receive = [0], Pair.receive

    def flipping(pair, memory, for_good=False):
        receive(pair, memory, for_good)
        if len(memory) > 20_000 or (every > 1 and len(memory) != 64):
            vars(pair)["seen"] = count[0] = vars(pair).get("seen", 0) + 1
            memory[len(memory) // 2] ^= vars(pair)["seen"] % every == 0

    Pair.receive = flipping
    save(local, 2, keep=1)
    return resume(local)


def test_a_bit_that_flips_in_transit_is_sent_again_or_fails_the_save(tmp_path):
    saved(tmp_path, "abc", 1)
    assert "keeps changing" in refusal(shardckpt.StorageError, tmp_path, "abc", with_a_bad_network, 1)
    assert agreed(tmp_path, "abc", resume) == 1
    assert agreed(tmp_path, "abc", with_a_bad_network, 7) == 2
    assert all(shardckpt.verify(tmp_path / machine).ok for machine in "abc")


def with_a_peer_that(local, number):
    if dist.get_rank() == 1:
        receive = Pair.receive

        def fatal(pair, memory, for_good=False):
            if len(memory) > 20_000:
                if number == signal.SIGSTOP:
                    os.system(f"(sleep 5; kill -KILL {os.getpid()}) &")
                os.kill(os.getpid(), number)
            receive(pair, memory, for_good)

        Pair.receive = fatal
    began = time.monotonic()
    with pytest.raises(shardckpt.RankError, match="lost rank 1"):
        save(local, 2, keep=1, timeout=4 if number == signal.SIGSTOP else 600)
    return time.monotonic() - began


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_a_peer_that_dies_or_stalls_is_named_and_nothing_hangs(tmp_path, number):
    saved(tmp_path, "abc", 1)
    assert max(filter(None, job(tmp_path, "abc", with_a_peer_that, number, dying=[1]))) < 100
    assert agreed(tmp_path, "cda", resume) == 1


@pytest.mark.system
@pytest.mark.parametrize("check_space", [True, False])
def test_a_full_ram_disk_on_one_machine(tmp_path, check_space):
    with mounts.tmpfs(tmp_path / "c", 3):
        saved(tmp_path, "abc", 1, 2, 3, 4, 5, 6, keep=3, reuse=False, check_space=check_space)  # which makes room
        (tmp_path / "c/other").write_bytes(bytes(shutil.disk_usage(tmp_path / "c").free))
        message = refusal(shardckpt.NoSpaceError, tmp_path, "abc", save, 7, check_space=check_space)
        assert "(rank 2) has 0 bytes free" in message and "Nothing was committed" in message
        assert not list(tmp_path.glob("*/step-00000007")) and agreed(tmp_path, "bc", resume) == 6

        saved(tmp_path, "abc", 7, check_space=check_space, fallback=tmp_path / "spare")
        assert agreed(tmp_path, "abc", resume, fallback=tmp_path / "spare") == 7
        assert_same(shardckpt.read(tmp_path / "spare"), whole(7))


def on_a_plain_path(local, work, *arguments):
    return work(local.path, *arguments)


def test_a_plain_path_that_is_not_shared_is_refused(tmp_path):
    message = refusal(shardckpt.StorageError, tmp_path, "xy", on_a_plain_path, save, 1)
    assert str(tmp_path / "x") in message and "NodeLocal" in message
    saved(tmp_path, "abc", 1)
    message = refusal(shardckpt.StorageError, tmp_path, "dbc", on_a_plain_path, resume)
    assert str(tmp_path / "d") in message and "NodeLocal" in message


def copied_twice(local, to):
    return [(each.path, each.bytes_written > 0) for each in (shardckpt.copy(local, to), shardckpt.copy(local, to))]


def test_a_copy_is_an_ordinary_checkpoint(tmp_path):
    saved(tmp_path, "abc", 1, 2, pin="best")
    flip(shards(tmp_path / "a/step-00000002")[0])
    (tmp_path / "b").chmod(0o700)
    made = tmp_path / "copy/step-00000002"
    assert agreed(tmp_path, "bdca", copied_twice, tmp_path / "copy") == [(made, True), (made, False)]
    assert_same(shardckpt.read(made), whole(2))
    (found,) = shardckpt.checkpoints(made.parent)
    assert (found.pins, found.part, made.stat().st_mode & 0o77) == (("best",), None, 0)


def through_dcp(local, is_saving):
    torch.manual_seed(not is_saving)
    model = torch.distributed.fsdp.fully_shard(torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Linear(300, 7)))
    tree = {"model": model.state_dict(), "epoch": 3 * is_saving}
    if is_saving:
        dcp.async_save(tree, storage_writer=Writer(local, step=1)).result()
    else:
        reader = Reader(local)
        for key in ("model", "epoch"):
            dcp.load(part := {key: tree[key]}, storage_reader=reader)
            tree.update(part)
    return tree["epoch"], [each.full_tensor().sum().item() for each in tree["model"].values()]


def test_dcps_writer_and_reader(tmp_path):
    expected = agreed(tmp_path, "abc", through_dcp, True)
    assert agreed(tmp_path, "dcdb", through_dcp, False) == expected


def trained(local, kind, seed, steps):
    setup = build(kind, seed)
    start = shardckpt.resume(setup.target, local)
    losses = setup.train(range(start, steps))
    shardckpt.save(setup.target, local, step=steps)
    return losses


def unbroken(kind):
    return build(kind, 0).train(range(4))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "zero3"])
def test_training_goes_on_bit_for_bit(tmp_path, kind):
    losses = job(tmp_path, "aabc", trained, kind, 0, 2)[0] + job(tmp_path, "dbcc", trained, kind, 1, 4)[0]
    assert losses == on_ranks(4, unbroken, kind)[0]


def keys_left_by_more_saves(local):
    counts = []
    for step in range(4):
        save(local, step, keep=1)
        dist.barrier()
        counts.append(dist.distributed_c10d._get_default_store().num_keys())
        dist.barrier()
    return counts


def test_ten_machines_and_a_store_that_does_not_grow(tmp_path):
    counts = job(tmp_path, "abcdefghij", keys_left_by_more_saves)[0]
    assert counts[-1] == counts[1] and {len(each) for each in holders(tmp_path, 3).values()} == {2}
    assert_same(shardckpt.read(poured(tmp_path, "abcdefghi")), whole(3))


@pytest.mark.parametrize("make", [lambda: NodeLocal("s3://a/b"), lambda: NodeLocal("a", copies=0)])
def test_bad_arguments(make):
    with pytest.raises(shardckpt.UsageError):
        make()


def test_a_call_that_takes_none_says_what_to_do(tmp_path):
    with pytest.raises(shardckpt.UsageError, match=r"copy\(\)"):
        shardckpt.read(NodeLocal(tmp_path))
