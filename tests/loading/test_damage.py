"""Damage is always found, named and passed over, and never loaded."""

import random

import pytest
import torch
from support.files import DAMAGE, file_of_kind, flip, names, shards
from support.trees import assert_same, blank, state_dicts, tensors, training_state

import shardckpt


@pytest.fixture
def two(run, small_shards):
    return [shardckpt.save(tensors(step), run, step=step).path for step in (1, 2)]


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("kind", ["shard", "index", "manifest"])
def test_damage_is_named_and_resume_falls_back(run, two, kind, how, caplog):
    file = file_of_kind(two[1], kind)
    DAMAGE[how](file)
    cause = {"empty": "empty", "missing": "missing", "one bit flipped": "corrupt"}.get(how, "cut short")
    for exact in ({"dir": two[1]}, {"dir": run, "step": 2}):
        with pytest.raises(shardckpt.DamagedError, match=f"{file.name}.*{cause}"):
            shardckpt.load(blank(tensors(0)), **exact)
    (finding,) = shardckpt.verify(run).findings
    assert finding.path == two[1] and file.name in finding.problem
    target = blank(tensors(0))
    assert shardckpt.resume(target, run) == 1
    assert_same(target, tensors(1))
    assert file.name in caplog.text


@pytest.mark.parametrize("kind", ["shard", "index", "manifest"])
def test_resume_never_starts_over_where_all_is_damaged(run, two, kind):
    for folder in two:
        flip(file_of_kind(folder, kind))
    with pytest.raises(shardckpt.DamagedError, match="No checkpoint .* is intact"):
        shardckpt.resume(blank(tensors(0)), run)


def test_a_fallback_leaves_nothing_of_the_abandoned_checkpoint(run):
    older, newer = training_state(0, steps=0), training_state(1)
    shardckpt.save({**older, "epoch": 1}, run, step=1)
    flip(shards(shardckpt.save({**newer, "epoch": 2}, run, step=2).path)[0])
    target = {**training_state(2), "epoch": 0}
    assert len(shardckpt.load(target, run).damaged) == 1
    assert target.pop("epoch") == 1
    assert_same(state_dicts(target), state_dicts(older))


def test_a_fallback_that_cannot_cover_what_was_overwritten_fails(run):
    shardckpt.save({"t0": torch.ones(50_000)}, run, step=1)
    flip(shards(shardckpt.save(tensors(2), run, step=2).path)[0])
    with pytest.raises(shardckpt.MismatchError, match="do not train on it"):
        shardckpt.resume(blank(tensors(0)), run, strict=False)


def test_verify_gives_every_finding_and_read_the_intact_rest(run, small_shards, caplog):
    from safetensors import safe_open

    saved = tensors(0, count=4)
    files = shards(shardckpt.save(saved, run).path)
    lost = [safe_open(file, "pt").keys()[0] for file in files[:2]]
    flip(files[0])
    files[1].unlink()
    assert sorted(finding.tensors for finding in shardckpt.verify(run).findings) == sorted((name,) for name in lost)
    assert_same(shardckpt.read(run, skip_damaged=True), {key: t for key, t in saved.items() if key not in lost})
    assert all(name in caplog.text for name in lost)


@pytest.mark.parametrize("kind", ["shard", "manifest"])
def test_known_damage_neither_counts_toward_keep_nor_is_deleted(run, two, kind):
    flip(file_of_kind(two[1], kind))
    assert shardckpt.resume(blank(tensors(0)), run) == 1
    shardckpt.save(tensors(3), run, step=3, keep=2)
    assert {each.step: each.status for each in shardckpt.checkpoints(run)} == {
        1: "committed",
        2: "damaged",
        3: "committed",
    }
    assert shardckpt.prune(run, damaged=True) == [two[1]]


def test_prune_proves_the_newest_before_it_deletes_the_others(run, two):
    flip(shards(two[1])[0])
    assert shardckpt.prune(run, keep=1) == [] and len(names(run)) == 2


def test_a_repaired_checkpoint_counts_again(run, two):
    flip(shards(two[1])[0])
    assert not shardckpt.verify(run)
    flip(shards(two[1])[0])
    assert shardckpt.verify(run) and shardckpt.checkpoints(run)[-1].status == "committed"


@pytest.mark.slow
def test_none_of_1000_bit_flips_loads(tmp_path):
    saved = {**tensors(0, elements=500), "half": torch.randn(999).bfloat16()}
    folders = [shardckpt.save(saved, tmp_path / str(on), step=1, compress=on).path for on in (False, True)]
    files = [file for folder in folders for file in sorted(folder.iterdir())]
    chance, target = random.Random(0), blank(saved)
    for trial in range(1000):
        file = files[trial % len(files)]
        place = chance.randrange(file.stat().st_size), chance.randrange(8)
        flip(file, *place)
        with pytest.raises(shardckpt.DamagedError):
            shardckpt.resume(target, file.parent.parent)
        flip(file, *place)
    for folder in folders:
        assert_same(shardckpt.read(folder), saved)
