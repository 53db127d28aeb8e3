"""A run folder: order, retention, reuse, pins, and requests that make no sense."""

import os
import shutil

import pytest
import torch
from support.files import contents, flip, names, shards
from support.runs import steps
from support.trees import assert_same, blank, tensors, training_state

import shardckpt
from shardckpt.api.session import reset_session


def save_steps(run, numbers, **options):
    return [shardckpt.save(tensors(step, elements=100), run, step=step, **options) for step in numbers]


def test_results_tell_the_path_step_and_bytes(run):
    result = shardckpt.save(tensors(0), run, step=500)
    assert (result.path, result.step, result.bytes_reused) == (run / "step-00000500", 500, 0)
    assert result.bytes_written == sum(map(len, contents(run).values())) == shardckpt.checkpoints(run)[0].size
    loaded = shardckpt.load(blank(tensors(0)), run)
    assert (loaded.path, loaded.step, loaded.skipped, loaded.damaged) == (result.path, 500, (), ())


def test_progress_counts_up_to_the_total(run, small_shards):
    for call in (shardckpt.save, shardckpt.load):
        calls = []
        call(tensors(0), run, progress=lambda *counts, calls=calls: calls.append(counts))
        assert len(calls) > 2 and calls == sorted(calls) and calls[-1][0] == calls[-1][1] >= 600_000


def test_a_step_is_never_invented(run):
    assert shardckpt.save({"x": 1}, run).step is None
    with pytest.raises(shardckpt.UsageError, match="no step"):
        shardckpt.resume({"x": 0}, run)


def test_a_first_run_resumes_at_zero_and_writes_nothing(run):
    assert shardckpt.resume({"x": 0}, run) == 0 and not run.exists()
    run.mkdir()
    (run / "train.log").touch()
    assert shardckpt.resume({"x": 0}, run) == 0


def test_resume_does_not_start_over_beside_other_checkpoints(run):
    run.mkdir()
    (run / "model.pt").touch()
    with pytest.raises(shardckpt.NotFoundError, match="shardckpt convert"):
        shardckpt.resume({"x": 0}, run)


def test_the_last_commit_is_the_newest_whatever_its_step_or_time(run):
    save_steps(run, [1000, 100])
    for path in run.rglob("*"):
        os.utime(path, (1e9, 1e9))
    assert shardckpt.resume({"t0": torch.zeros(100)}, run) == 100
    save_steps(run, [50], keep=2)
    assert steps(run) == [1000, 100, 50]  # the highest step is spared


def test_saving_a_step_again_leaves_the_first_as_it_was(run):
    first = shardckpt.save(tensors(0), run, step=1).path
    before = contents(first)
    assert shardckpt.save(tensors(1), run, step=1).path.name == "step-00000001-2"
    assert contents(first) == before
    assert_same(shardckpt.read(run, step=1), tensors(1))
    assert_same(shardckpt.read(first), tensors(0))


def test_load_then_save_to_the_same_place(run):
    shardckpt.save(tensors(0), run, step=1)
    state = shardckpt.read(run)
    shardckpt.save(state, run, step=1, keep=1)
    assert_same([state, shardckpt.read(run)], [tensors(0)] * 2)


def test_keep_every_and_pins(run):
    for step in range(1, 12):
        save_steps(run, [step], keep=2, keep_every=5, pin={2: "best", 3: True, 7: "best"}.get(step, False))
    assert steps(run) == [3, 5, 7, 10, 11]
    shardckpt.unpin(run, step=3)
    shardckpt.pin(run, step=10, label="best")
    assert [path.name for path in shardckpt.prune(run, keep=1, dry_run=True)] == names(run)[:3]
    assert steps(run) == [3, 5, 7, 10, 11]
    shardckpt.prune(run, keep=1)
    assert [(each.step, each.pins) for each in shardckpt.checkpoints(run)] == [(10, ("best",)), (11, ())]


def test_a_commit_that_a_crash_left_marked_stays_within_keep(run):
    (save_steps(run, [1])[0].path / "incomplete").touch()
    save_steps(run, [2], keep=2)
    assert steps(run) == [1, 2]
    save_steps(run, [3], keep=2)
    assert steps(run) == [2, 3]


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize("is_known", [False, True])
def test_the_save_that_takes_a_checkpoints_label_prunes_it(run, is_marked, is_known):
    (first,) = save_steps(run, [1], pin="best")
    if is_marked:  # as after a crash just past the manifest
        (first.path / "incomplete").touch()
    if not is_known:
        reset_session()
    elif is_marked:
        save_steps(run, [2], keep=1)
    save_steps(run, [3], keep=1, pin="best")
    assert [(each.step, each.pins) for each in shardckpt.checkpoints(run)] == [(3, ("best",))]


def test_pruning_touches_only_our_own_files(run):
    (first,) = save_steps(run, [1])
    (first.path / "notes.txt").write_text("mine")
    (run / "step-final").mkdir()
    save_steps(run, [2, 3], keep=1)
    assert (first.path / "notes.txt").read_text() == "mine" and (run / "step-final").exists()
    assert not shards(first.path) and shardckpt.verify(run).ok


def test_mixed_runs_stop_pruning_and_ask_for_a_choice(run, tmp_path, caplog):
    save_steps(run, [1])
    (other,) = save_steps(tmp_path / "other", [2])
    shutil.copytree(other.path, run / other.path.name)
    with pytest.raises(shardckpt.UsageError, match="different runs"):
        shardckpt.read(run)
    assert shardckpt.prune(run, keep=1) == [] and "Nothing is pruned" in caplog.text
    assert_same(shardckpt.read(run, step=2), tensors(2, elements=100))


def test_tied_sequences_stop_pruning_and_ask_for_a_choice(run, tmp_path):
    save_steps(run, [1])
    shutil.copytree(run, tmp_path / "fork")
    save_steps(run, [2])
    shutil.move(save_steps(tmp_path / "fork", [3])[0].path, run)
    with pytest.raises(shardckpt.UsageError, match="side by side"):
        shardckpt.read(run)
    assert shardckpt.prune(run, keep=1) == []


def fine_tuned(step):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(700, 700).requires_grad_(False), torch.nn.Linear(700, 2))
    model[1].weight.data += step
    return model


def test_unchanged_shards_are_linked_and_each_checkpoint_stands_alone(run):
    first, second = (shardckpt.save(fine_tuned(step), run, step=step) for step in (1, 2))
    assert second.bytes_reused > 700 * 700 * 4 and second.bytes_written < 30_000
    assert shards(first.path)[0].samefile(shards(second.path)[0])
    shutil.rmtree(first.path)
    assert_same(shardckpt.read(run)["model"], fine_tuned(2).state_dict())


def test_reuse_can_be_turned_off_or_pointed_elsewhere(run, tmp_path):
    shardckpt.save(fine_tuned(1), run)
    independent = shardckpt.save(fine_tuned(1), run, reuse=False)
    assert independent.bytes_reused == 0 and shards(independent.path)[0].stat().st_nlink == 1
    for number, source in enumerate((run, independent.path)):
        linked = shardckpt.save(fine_tuned(2), tmp_path / str(number), reuse_from=source)
        assert shards(linked.path)[0].samefile(shards(independent.path)[0])


def test_a_damaged_old_shard_does_not_poison_the_next_save(run):
    first = shardckpt.save(fine_tuned(1), run, step=1)
    flip(shards(first.path)[0])
    os.utime(shards(first.path)[0], (1e9, 1e9))  # the clock may not have ticked since the save
    second = shardckpt.save(fine_tuned(2), run, step=2)
    assert shardckpt.verify(second.path).ok and not shardckpt.verify(first.path).ok


def test_entries_that_the_target_lacks_are_not_read(run):
    saved = {"wanted": torch.ones(10), "large": torch.randn(1_000_000)}
    os.unlink(shards(shardckpt.save(saved, run).path)[0])
    target = {"wanted": torch.zeros(10)}
    shardckpt.load(target, run)
    assert_same([target, shardckpt.read(run, keys=["wanted"])], [{"wanted": torch.ones(10)}] * 2)


def test_read_picks_keys(run):
    shardckpt.save(training_state(), run)
    tree = shardckpt.read(run, keys=["model.0.*", ("optimizer", "param_groups")])
    assert {key: list(value) for key, value in tree.items()} == {
        "model": ["0.weight", "0.bias"],
        "optimizer": ["param_groups"],
    }
    with pytest.raises(shardckpt.NotFoundError, match="modle"):
        shardckpt.read(run, keys=["modle"])


READERS = [shardckpt.read, shardckpt.verify, shardckpt.checkpoints, shardckpt.prune, shardckpt.pin]


@pytest.mark.parametrize("call", [*READERS, lambda path: shardckpt.load({"x": 0}, path)])
@pytest.mark.parametrize("name", ["absent", "photos", "photos/cat.jpg"])
def test_a_path_that_is_no_run_is_named(tmp_path, call, name):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.jpg").write_text("meow")
    with pytest.raises(shardckpt.ShardckptError, match=name):
        call(tmp_path / name)
    assert names(tmp_path) == ["photos"] and names(tmp_path / "photos") == ["cat.jpg"]


@pytest.mark.parametrize(
    "options",
    [{"step": -1}, {"step": 1.5}, {"step": True}, {"keep": 0}, {"keep_every": "2"}, {"pin": "../x"}, {"timeout": 0}],
    ids=str,
)
def test_a_bad_option_is_refused_before_any_write(run, options):
    with pytest.raises(shardckpt.UsageError, match=next(iter(options))):
        shardckpt.save({"x": 1}, run, **options)
    assert not run.exists()


def test_swapped_arguments_and_misspelt_options(run):
    with pytest.raises(shardckpt.UsageError, match="dir is a path or a URL"):
        shardckpt.save(str(run), {"x": 1})
    with pytest.raises(TypeError, match="kep"):
        shardckpt.save({"x": 1}, run, kep=2)


def test_a_checkpoint_or_a_file_is_no_place_to_save(run):
    (first,) = save_steps(run, [1])
    before = contents(run)
    for place in (first.path, first.path / "manifest"):
        with pytest.raises(shardckpt.UsageError):
            shardckpt.save({"x": 1}, place)
    assert contents(run) == before


def test_an_absent_step_lists_those_there_are(run):
    save_steps(run, [1, 2])
    with pytest.raises(shardckpt.NotFoundError, match="no checkpoint of step 7. It has 2, 1"):
        shardckpt.resume({"x": 0}, run, step=7)


def test_skip_reaches_into_plain_dicts_but_not_into_objects(run):
    shardckpt.save({"meta": {"epoch": 3, "best": 0.1}, "scaler": torch.amp.GradScaler("cpu")}, run)
    target = {"meta": {"epoch": 0, "best": 9.0}}
    shardckpt.load(target, run, skip=["meta.best"])
    assert target == {"meta": {"epoch": 3, "best": 9.0}}
    with pytest.raises(shardckpt.UsageError, match="as a whole"):
        shardckpt.load({"scaler": torch.amp.GradScaler("cpu")}, run, skip=["scaler.scale"])


def test_a_pin_outlasts_damage_to_the_manifest(run):
    flip(save_steps(run, [1], pin=True)[0].path / "manifest")
    assert shardckpt.prune(run, damaged=True) == []
