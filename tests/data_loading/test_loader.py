"""shardckpt.DataLoader."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.interrupts import is_interrupted
from support.ranks import on_ranks
from torch.utils import data

import shardckpt
from shardckpt.data.batches import BatchMaker


class Augmented(data.Dataset):
    def __init__(self, length=29):
        self.length, self.asked = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.asked.append(index)
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(1).item()], dtype=torch.float64)


def batches_until(stop, run, workers=0, **options):
    """This rank's batches from where the run has got to, with a global batch of 6."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    loader = shardckpt.DataLoader(Augmented(), 6 // ranks, shuffle=True, seed=3, num_workers=workers, **options)
    step, seen = shardckpt.resume({"data": loader}, run), []
    while step < stop:
        for batch in loader:
            seen.append(batch.tolist())
            if (step := step + 1) == stop:
                shardckpt.save({"data": loader}, run, step=step)
                break
    return seen


def joined(by_rank):
    return [sum(parts, []) for parts in zip(*by_rank, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [3, 5])  # in the middle of an epoch, and after its short last batch
def test_two_ranks_with_workers_and_then_three_see_the_batches_of_an_unbroken_run(tmp_path, run, stop):
    unbroken = batches_until(12, tmp_path / "unbroken")
    assert joined(on_ranks(2, batches_until, stop, run, 2)) + joined(on_ranks(3, batches_until, 12, run)) == unbroken
    epochs = [sum(unbroken[start : start + 5], []) for start in (0, 5)]
    assert all(sorted(row[0] for row in epoch) == list(range(29)) for epoch in epochs)
    assert [row[0] for row in epochs[0]] != [row[0] for row in epochs[1]]
    assert len({value for epoch in epochs for row in epoch for value in row[1:]}) == 2 * 29 * 3


def test_resuming_reads_no_skipped_sample(run):
    first, second = (shardckpt.DataLoader(Augmented(), 4, shuffle=True) for _ in range(2))
    next(iter(first))
    shardckpt.save({"data": first}, run)
    shardckpt.load({"data": second}, run)
    assert len(list(second)) == len(second) - 1 == 7 and second.epoch == 1
    assert sorted([*set(first.dataset.asked), *set(second.dataset.asked)]) == list(range(29))


def generator_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("workers", [0, 1])
def test_the_training_loop_s_generators_are_left_alone(workers):
    before = generator_states()
    assert len(list(shardckpt.DataLoader(Augmented(), 8, shuffle=True, num_workers=workers))) == 4
    assert generator_states() == before


def interrupt_batches():
    def look():
        if generator_states() != before:
            changed_at.append(point)

    before, changed_at = generator_states(), []
    for point in itertools.count(1):
        batches = iter(shardckpt.DataLoader(Augmented(), 2))
        if not is_interrupted(batches.__next__, point, BatchMaker.__getitem__, handler=look):
            return point, changed_at
        before = generator_states()


def test_a_save_after_ctrl_c_would_find_the_training_loop_s_generators():
    [(points, changed_at)] = on_ranks(1, interrupt_batches)
    assert points > 40 and changed_at == []


def test_a_sample_that_raises_leaves_the_generators_alone():
    before = generator_states()
    with pytest.raises(IndexError):
        list(shardckpt.DataLoader(data.Subset([0], [0, 1]), 2))
    assert generator_states() == before


def one_epoch(length, drop_last, in_groups):
    group = [dist.new_group([0, 2]), dist.new_group([1])][dist.get_rank() % 2] if in_groups else None
    loader = shardckpt.DataLoader(range(length), 2, drop_last=drop_last, group=group)
    assert len(loader) == len(batches := [batch.tolist() for batch in loader])
    return batches


def test_the_last_short_batch_and_groups():
    assert on_ranks(3, one_epoch, 8, False, False) == [[[0, 1], [6]], [[2, 3], [7]], [[4, 5], [6]]]
    assert on_ranks(3, one_epoch, 5, True, True) == [[[0, 1]], [[0, 1], [2, 3]], [[2, 3]]]


def test_a_rollback_inside_the_loop_drops_what_was_prefetched(run):
    loader, seen = shardckpt.DataLoader(range(5), num_workers=1, persistent_workers=True), []
    for batch in loader:
        seen.append(batch.item())
        if seen == [0, 1]:
            shardckpt.save({"data": loader}, run)
        if seen == [0, 1, 2, 3, 4]:
            shardckpt.load({"data": loader}, run)
    assert seen == [0, 1, 2, 3, 4, 2, 3, 4]


def test_set_epoch_keeps_the_place_in_the_current_epoch():
    loader = shardckpt.DataLoader(range(3))
    list(itertools.islice(loader, 2))
    loader.set_epoch(0)
    assert [batch.item() for batch in loader] == [2]
    assert list(shardckpt.DataLoader(range(3), 4, drop_last=True)) == []


def test_what_it_cannot_resume_is_refused(run):
    for arguments, options in [((1, False, [0]), {}), ((), {"batch_sampler": [[0]]}), ((None,), {})]:
        with pytest.raises(shardckpt.UsageError):
            shardckpt.DataLoader(range(3), *arguments, **options)
    with pytest.raises(shardckpt.UnsupportedError, match="StatefulDataLoader"):
        shardckpt.DataLoader(data.ChainDataset([]))
    shardckpt.save({"data": shardckpt.DataLoader(range(3))}, run)
    for call in (shardckpt.save, shardckpt.load):
        with pytest.raises(
            shardckpt.UnsupportedError, match="data is a plain.*shardckpt.DataLoader.*StatefulDataLoader"
        ):
            call({"data": data.DataLoader(range(3))}, run)


@pytest.mark.filterwarnings("ignore")
def test_a_stateful_loader_s_own_generator_shuffles_the_next_epoch_alike(run):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    saved, target = (kind(range(9), shuffle=True, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    next(rest := iter(saved))
    shardckpt.save({"data": saved}, run)
    shardckpt.load({"data": target}, run)
    assert [*target, *target] == [*rest, *saved]


def test_an_epoch_that_was_saved_on_its_last_batch_is_not_run_again(run):
    assert len(list(saved := shardckpt.DataLoader(range(4), 2))) == 2
    shardckpt.save({"loader": saved}, run)
    shardckpt.load({"loader": (loader := shardckpt.DataLoader(range(4), 2))}, run)
    assert [len(loader.set_epoch(epoch) or list(loader)) for epoch in (0, 1, 1)] == [0, 2, 2]


def samples(batches):
    return [int(sample) for batch in batches for sample in batch]


def order_after_seeding(seed):
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(seed + rank)
    if rank:
        dist.barrier()  # as under main_process_first
    loader = shardckpt.DataLoader(range(64), 8 // (dist.get_world_size() if dist.is_initialized() else 1), shuffle=True)
    if dist.is_initialized() and not rank:
        dist.barrier()
    return [batch.tolist() for batch in loader]


def test_without_a_seed_the_first_rank_s_manual_seed_decides():
    assert order_after_seeding(1) == order_after_seeding(1) != order_after_seeding(2)
    assert joined(on_ranks(2, order_after_seeding, 1)) == order_after_seeding(1)


@pytest.mark.parametrize("most_listed", [10, 1000])
def test_a_state_from_before_long_orders_were_computed_goes_on_in_its_own(run, monkeypatch, most_listed):
    monkeypatch.setattr("shardckpt.data.order.MOST_LISTED", most_listed)
    loader = shardckpt.DataLoader(range(12), 4, shuffle=True)
    loader.load_state_dict({"seed": 0, "epoch": 1, "samples": 4, "length": 12})
    shardckpt.save({"data": loader}, run)
    shardckpt.load({"data": (loader := shardckpt.DataLoader(range(12), 4, shuffle=True))}, run)
    assert samples(loader) == [10, 3, 8, 2, 9, 7, 11, 6]  # as 1.1.21 gives it


@pytest.mark.parametrize("length", [1, 2, 5, 64, 65, 40_000])
def test_a_computed_order_has_each_sample_once_and_resumes(monkeypatch, length):
    monkeypatch.setattr("shardckpt.data.order.MOST_LISTED", 0)
    unbroken, resumed = (shardckpt.DataLoader(range(length), 7, shuffle=True, seed=1) for _ in range(2))
    first, second = samples(unbroken), samples(unbroken)
    assert sorted(first) == sorted(second) == list(range(length))
    resumed.load_state_dict({**resumed.state_dict(), "epoch": 1, "samples": length // 2})
    assert samples(resumed) == second[length // 2 :]
    if length > 1000:
        assert np.abs(np.corrcoef([range(length), first, second, np.roll(first, 1)]) - np.eye(4)).max() < 0.02


def test_a_huge_dataset_needs_no_list_of_its_samples():
    batch = next(iter(shardckpt.DataLoader(range(10**15), 64, shuffle=True)))
    assert len(batch.unique()) == 64 and 10**14 < batch.max() < 10**15


@pytest.mark.parametrize("length", [3, 12])
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_look_at_the_first_batch_takes_nothing(run, length, is_kept):
    def look():
        next(iterator := iter(loader))
        return iterator if is_kept else None

    loader, unbroken = (shardckpt.DataLoader(range(length), 4, shuffle=True, seed=0) for _ in range(2))
    for _ in range(2):  # when it is new, and after a load
        iterator = look()  # noqa: F841
        assert is_kept or loader.epoch == unbroken.epoch
        assert samples(loader) == samples(unbroken)
        loader.load_state_dict(unbroken.state_dict())


def test_only_the_first_iterator_is_a_look():
    loader = shardckpt.DataLoader(range(9))
    assert [next(iter(loader)).item() for _ in range(4)] == [0, 0, 1, 2]


def test_a_dataset_that_has_grown_finishes_its_epoch_and_one_that_has_shrunk_is_refused(run):
    first, grown, shrunk = (shardckpt.DataLoader(range(length), 4, shuffle=True, seed=0) for length in (32, 40, 24))
    seen = samples(itertools.islice(first, 3))
    shardckpt.save({"data": first, "t": torch.ones(1)}, run, step=3)
    shardckpt.resume({"data": grown}, run)
    assert sorted(seen + samples(grown)) == list(range(32)) and sorted(samples(grown)) == list(range(40))
    with pytest.raises(shardckpt.MismatchError, match="(?s)shrunk from 32 samples to 24.*Nothing was changed"):
        shardckpt.resume({"data": shrunk, "t": torch.zeros(1)}, run)
    shardckpt.save({"data": grown}, run, step=4)  # between epochs
    shardckpt.resume({"data": shrunk}, run)
    assert sorted(samples(shrunk)) == list(range(24))


class Table:
    """It has only __getitems__, and draws for some samples."""

    def __init__(self, draw, is_collated=False):
        self.draw, self.is_collated, self.calls = draw, is_collated, 0

    def __len__(self):
        return 24

    def __getitems__(self, indices):
        self.calls += 1
        rows = [float(self.draw()) if index % 11 == 10 else float(index) for index in indices]
        return torch.tensor(rows) if self.is_collated else rows


def test_a_batch_is_fetched_in_one_call():
    assert samples(shardckpt.DataLoader(table := Table(lambda: 0), 8)) == [x * (x % 11 != 10) for x in range(24)]
    assert table.calls == 3


DRAWS = [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn, lambda: torch.rand(())]


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("where", ["sample", "collated fetch", "collate_fn"])
def test_random_numbers_depend_only_on_the_samples_wherever_they_are_first_drawn(draw, where):
    def from_sample(start, batch_size=4):
        draw()  # which leaves a second normal value waiting
        table = Table(float if where == "collate_fn" else draw, where == "collated fetch")
        collate = (lambda rows: [*rows, float(draw())]) if where == "collate_fn" else lambda rows: [*map(float, rows)]
        loader = shardckpt.DataLoader(table, batch_size, collate_fn=collate, seed=0)
        loader.load_state_dict({**loader.state_dict(), "samples": start})
        before, batches = generator_states(), list(loader)
        assert generator_states() == before
        return batches

    assert from_sample(0)[5:] == from_sample(20) and from_sample(0)[2:] == from_sample(8)
    if where == "sample":
        assert sum(from_sample(0, 1), []) == sum(from_sample(0, 12), [])


def order_in_a_group_of_its_own():
    own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    torch.manual_seed(100 + dist.get_rank())
    return samples(shardckpt.DataLoader(range(20), 4, shuffle=True, group=own))


def test_the_ranks_that_split_one_model_get_the_same_batches():
    first, second = on_ranks(2, order_in_a_group_of_its_own)
    assert first == second != sorted(first)


class PaddingAndMasking:
    def __len__(self):
        return 8

    def __getitems__(self, indices):
        return list(torch.rand(len(indices), max(indices) + 1))


def test_a_dataset_that_pads_a_batch_and_draws_goes_on_exactly():
    unbroken = list(shardckpt.DataLoader(PaddingAndMasking(), 4, seed=0))
    (resumed := shardckpt.DataLoader(PaddingAndMasking(), 4)).load_state_dict(
        {"seed": 0, "epoch": 0, "samples": 4, "length": 8}
    )
    assert [batch.shape for batch in unbroken] == [(4, 4), (4, 8)] and torch.equal(next(iter(resumed)), unbroken[1])
