"""A Trainer's output folder as one run. The stock folders here are made with the stock Trainer's file names."""

import errno
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
from safetensors.torch import save_file
from support.files import contents, flip, names, shards

import shardckpt
from shardckpt.cli.inspect import describe
from shardckpt.conversion.verify import check_stock
from shardckpt.run import owners
from shardckpt.run.trainer.output import OutputDir
from shardckpt.storage.local import LocalStorage
from shardckpt.storage.location import locate


def state(step):
    return {"model": {"w": torch.full((300,), float(step))}}


def stock(output, step):
    folder = output / f"checkpoint-{step}"
    folder.mkdir(parents=True)
    save_file(state(step)["model"], folder / "model.safetensors")
    torch.save({"state": {0: {"m": torch.ones(3000)}}, "param_groups": [{"params": [0]}]}, folder / "optimizer.pt")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}, indent=2) + "\n")
    return folder


def as_in_1_0(output, step):
    return shardckpt.save(state(step), output / f"checkpoint-{step}", step=step, keep=1).path


def save(output, step, best=None, tree=None, **options):
    return shardckpt.save(tree or state(step), OutputDir(str(output), check_stock, best), step=step, **options).path


def with_small_files(output, step):
    folder = save(output, step).parent
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    (folder / "config.json").write_text("{}")
    return folder


def numbers(output):
    return sorted(int(name.removeprefix("checkpoint-")) for name in names(output))


@pytest.fixture
def mixed(run):
    save(run, 100), stock(run, 9), as_in_1_0(run, 20), stock(run, 30)  # the order is that of N, not of time or text
    return run


def test_every_command_takes_it(mixed, tmp_path):
    listed = [(each.step, each.status) for each in shardckpt.checkpoints(mixed)]
    assert listed == [(9, "stock"), (20, "committed"), (30, "stock"), (100, "committed")]
    assert len((result := shardckpt.verify(mixed)).checked) == 4 and result.ok
    assert shardckpt.read(mixed)["model"]["w"][0] == 100
    assert shardckpt.resume(target := state(0), mixed, step=20) == 20 == target["model"]["w"][0]
    for step in (20, 30):
        assert describe(locate(mixed), step)["step"] == step
        assert shardckpt.convert(mixed, tmp_path / f"{step}.pt", step=step).step == step
        assert torch.load(tmp_path / f"{step}.pt")["model"]["w"][0] == step
    assert not shardckpt.diff(mixed, shardckpt.copy(mixed, tmp_path / "copy").path)
    shardckpt.pin(mixed, step=9, label="first")
    assert shardckpt.convert(mixed, tmp_path / "first.pt", step="first").step == 9
    shardckpt.prune(mixed, keep=2)
    assert numbers(mixed) == [9, 30, 100]
    shardckpt.unpin(mixed, step=9)
    shardckpt.prune(mixed, keep=1)
    assert numbers(mixed) == [100]


def test_a_load_does_not_pass_over_a_newer_stock_checkpoint(run):
    save(run, 1), stock(run, 2)
    with pytest.raises(shardckpt.UnsupportedError, match="checkpoint-2 was written by the stock Trainer"):
        shardckpt.load(state(0), run)


def test_a_load_falls_back_to_the_number_before(run):
    as_in_1_0(run, 1)
    flip(shards(save(run, 2))[0])
    assert shardckpt.resume(state(0), run) == 1


def test_prune_proves_a_stock_checkpoint_before_it_relies_on_it(run):
    stock(run, 1), stock(run, 2)
    flip(file := stock(run, 3) / "optimizer.pt", file.stat().st_size // 2)
    shardckpt.prune(run, keep=1)
    assert [(each.step, each.status) for each in shardckpt.checkpoints(run)] == [(2, "stock"), (3, "damaged")]
    assert [finding.path for finding in shardckpt.verify(run).findings] == [run / "checkpoint-3"]


def test_rotation_spares_the_highest_step_and_the_last_without_nan(mixed, caplog):
    save(mixed, 1, keep=1)
    assert numbers(mixed) == [1, 100] and "its step is above those being saved" in caplog.text
    assert shardckpt.resume(state(0), mixed) == 1 and shardckpt.prune(mixed, keep=1, dry_run=True)[0].name.endswith(
        "100"
    )
    for step in (101, 102, 103):
        layer = torch.nn.Linear(1, 1)
        layer.weight.data.fill_(1 if step == 101 else torch.nan)
        save(mixed, step, tree={"model": layer}, keep=1)
    assert numbers(mixed) == [101, 103]


@pytest.mark.parametrize("keep, left", [(1, [2, 6]), (2, [2, 6]), (3, [2, 5, 6])])
def test_the_best_counts_as_one_of_those_kept(run, keep, left):
    for step in range(1, 7):
        save(run, step, best=min(step, 2), keep=keep)
    assert numbers(run) == left


def test_a_step_that_is_saved_again_stays_one_run_of_one_checkpoint(run):
    as_in_1_0(run, 1), as_in_1_0(run, 2)
    save(run, 1, tree=state(7))
    assert len(shardckpt.checkpoints(run / "checkpoint-1")) == 1 and numbers(run) == [1, 2]
    assert shardckpt.read(run / "checkpoint-1")["model"]["w"][0] == 7


def test_only_what_a_trainer_left_is_deleted(run, tmp_path):
    (stock(run, 1) / "trainer_state.json").unlink()  # or another program's weights
    (stock(run, 2) / "trainer_state.json").write_text('{"global_st')
    for step, file in ((3, "training_args.bin"), (4, "unfinished")):
        (run / f"checkpoint-{step}").mkdir()
        (run / f"checkpoint-{step}" / file).touch()
    (run / "checkpoint-5").symlink_to(stock(tmp_path / "other", 5))
    (run / "checkpoint-6").symlink_to(save(tmp_path / "other", 6).parent)
    save(run, 7, keep=1)
    shardckpt.prune(run, keep=1, damaged=True)
    assert numbers(run) == [1, 2, 3, 7]
    assert len((result := shardckpt.verify(tmp_path / "other")).checked) == 2 and result.ok


def before_each_operation(patch, before, operations=("list", "names", "write", "sync", "remove", "remove_folder")):
    for name in operations:
        real = getattr(LocalStorage, name)
        patch.setattr(LocalStorage, name, lambda *arguments, real=real: (before(), real(*arguments))[1])


def pin_during_a_rotation(output, at, monkeypatch):
    """The rotating save stands still at that operation until the pin ends or waits. None if it has fewer."""
    go_on, operations, pinning = threading.Event(), count(), []

    def before():
        if threading.current_thread() is threading.main_thread() and next(operations) == at:
            pinning.append(pool.submit(shardckpt.pin, output, step=1))
            pinning[0].add_done_callback(lambda _: go_on.set())
            go_on.wait()

    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr("shardckpt.run.pins.pause", lambda _: go_on.set())
        before_each_operation(patch, before)
        save(output, 2, keep=1)
    return pinning[0] if pinning else None


@pytest.mark.parametrize("make", [with_small_files, stock])
def test_a_pin_at_any_moment_of_a_rotation_keeps_the_whole_folder_or_raises(tmp_path, monkeypatch, make):
    outcomes = set()
    for at in count():
        expected = contents(folder := make(output := tmp_path / str(at), 1))
        if not (pinning := pin_during_a_rotation(output, at, monkeypatch)):
            break
        if error := pinning.exception():
            assert isinstance(error, shardckpt.NotFoundError) and numbers(output) == [2], at
        else:
            assert contents(folder) == expected | {pinning.result().relative_to(folder) / "pin-kept": b""}, at
        outcomes.add(error is None)
    assert outcomes == {False, True}


def read_during_a_deletion(read, output, at, monkeypatch):
    """The deletion comes before that operation of the reader, even within a listing. None if it has fewer."""
    operations, deleted = count(), []

    def before():
        if next(operations) == at:
            deleted.extend(shardckpt.prune(output, keep=1))

    with monkeypatch.context() as patch:
        before_each_operation(patch, before, ("list", "names", "stat", "open"))
        result = read(output)
    return result if deleted else None


@pytest.mark.parametrize("make, has_ended", [(with_small_files, True), (stock, True), (stock, False)])
@pytest.mark.parametrize(
    "is_sound",
    [
        lambda output: all(each.status != "damaged" for each in shardckpt.checkpoints(output)),
        lambda output: shardckpt.verify(output).ok,
    ],
    ids=["checkpoints", "verify"],
)
def test_a_reader_does_not_take_a_deletion_for_damage(tmp_path, monkeypatch, make, has_ended, is_sound):
    if not has_ended:
        monkeypatch.setattr("shardckpt.run.trainer.output.remove_tree", lambda _: None)
    for at in count():
        make(output := tmp_path / str(at), 1), save(output, 2)
        if (result := read_during_a_deletion(is_sound, output, at, monkeypatch)) is None:
            break
        assert result, at
    assert at > 10


@pytest.mark.parametrize("make", [with_small_files, stock])
def test_a_disk_too_full_for_an_empty_file_can_be_pruned(run, monkeypatch, make):
    make(run, 1), save(run, 2)

    def refuse(storage, path, data):
        raise OSError(errno.ENOSPC, "No space left on device", path)

    monkeypatch.setattr(LocalStorage, "write", refuse)
    shardckpt.prune(run, keep=1)
    assert numbers(run) == [2]


def test_a_pin_keeps_what_is_left_of_a_deletion(run):
    (folder := stock(run, 1)).joinpath("trainer_state.json").unlink()
    (folder / "unfinished").touch(), (folder / "pin-kept").touch()
    expected = contents(folder)
    save(run, 2, keep=1)
    assert contents(folder) == expected


@pytest.mark.parametrize("make", [with_small_files, stock])
def test_a_checkpoint_that_is_in_use_keeps_all_its_files(run, make):
    folder, owner = make(run, 1), owners.new_owner()
    (shardckpt.checkpoints(run)[0].path / owner).touch()
    expected = contents(folder)
    save(run, 2, keep=1)
    assert contents(folder) == expected
    owners.at_work.discard(owner)
    save(run, 3, keep=1)
    assert numbers(run) == [3]


def test_so_does_one_that_cannot_be_deleted(run, monkeypatch):
    expected, write = contents(folder := with_small_files(run, 1)), LocalStorage.write

    def refuse_there(storage, path, data):
        if "step-00000001" in path:
            raise PermissionError(errno.EACCES, "Permission denied", path)
        write(storage, path, data)

    monkeypatch.setattr(LocalStorage, "write", refuse_there)
    save(run, 2, keep=1)
    assert contents(folder) == expected


def test_a_pinned_stock_checkpoint_outlasts_ours_in_its_folder(run):
    folder = stock(run, 1)
    shardckpt.pin(run)
    expected = contents(folder)
    save(run, 1), save(run, 2, keep=1)
    assert contents(folder) == expected
    assert [(each.status, each.pins) for each in shardckpt.checkpoints(run)] == [
        ("stock", ("kept",)),
        ("committed", ()),
    ]


def test_an_ordinary_save_beside_them_prunes_none_of_them(mixed):
    for step in (1, 2):
        shardckpt.save(state(step), mixed, step=step, keep=1)
    assert len(list(mixed.glob("checkpoint-*"))) == 4
    assert [each.step for each in shardckpt.checkpoints(mixed)] == [2]


def test_another_jobs_checkpoints_in_the_fallback_are_left_alone(run, tmp_path):
    save(other := tmp_path / "other", 1), stock(other, 2)
    save(run, 3, keep=1, fallback=other)
    assert numbers(other) == [1, 2]
    assert [each.step for each in shardckpt.checkpoints(run, fallback=other)] == [3]


def test_a_step_saved_again_through_a_link_stays(run, tmp_path):
    run.mkdir()
    (run / "checkpoint-4").symlink_to(save(tmp_path / "other", 4).parent)
    save(run, 4, tree=state(7))
    assert shardckpt.read(run)["model"]["w"][0] == 7


def test_a_model_at_the_top_is_what_the_folder_stands_for(mixed, tmp_path):
    save_file(state(5)["model"], mixed / "model.safetensors")
    for step, value in ((None, 5), (20, 20), (21, 5)):
        shardckpt.convert(mixed, tmp_path / f"{step}.pt", step=step)
        assert torch.load(tmp_path / f"{step}.pt")["model"]["w"][0] == value
    assert describe(locate(mixed), None)["path"] == mixed
    (mixed / "model.safetensors").write_bytes((mixed / "model.safetensors").read_bytes()[:-9])
    assert {finding.path for finding in shardckpt.verify(mixed).findings} == {mixed}


def test_the_best_by_a_metric_may_be_a_stock_checkpoint(run):
    history = [{"step": 1, "loss": 9.0}, {"step": 1, "eval_loss": 0.25}]
    (stock(run, 1) / "trainer_state.json").write_text(json.dumps({"global_step": 1, "log_history": history}))
    save(run, 2, metrics={"eval_loss": 0.5})
    assert [each.metrics for each in shardckpt.checkpoints(run)] == [{"eval_loss": 0.25}, {"eval_loss": 0.5}]
    assert [describe(locate(run), step)["step"] for step in ("min:eval_loss", "max:eval_loss")] == [1, 2]


def test_a_folder_of_lightnings_checkpoints_names_one_to_pass(run):
    shardckpt.save(state(1), run / "last.ckpt")
    with pytest.raises(shardckpt.NotFoundError, match="Its last.ckpt is one"):
        shardckpt.read(run)
