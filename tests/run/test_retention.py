"""Never delete what someone will want."""

import errno
import logging
import shlex
import threading

import numpy as np
import pytest
import torch
from support.disk import Disk
from support.files import contents, flip, names, shards
from support.runs import fill, in_the_fallback, rewrite_manifest, state, steps

import shardckpt
from shardckpt.cli.main import app
from shardckpt.storage.local import LocalStorage


def test_a_relaunch_without_resume_spares_the_highest_step_and_warns_once(run, caplog):
    fill(run, 9000, 10000)
    fill(run, 1, 2, 3, 4, keep=2, keep_every=7000)
    assert steps(run) == [10000, 3, 4] and caplog.text.count("is kept, since") == 1
    app(shlex.split(caplog.text.partition("To remove it: shardckpt ")[2]), standalone_mode=False)
    assert steps(run) == [3, 4]


def test_the_highest_step_goes_once_the_run_has_passed_it(run):
    fill(run, 5)
    fill(run, 1, 4, 5, keep=1)
    assert names(run) == ["step-00000005-2"]


def test_falling_back_says_when_the_step_goes_up(run, caplog):
    fill(run, 100)
    flip(shards(fill(run, 1, keep=1)[0])[0])
    assert shardckpt.resume(state(), run) == 100 and "gone up from step 1 to step 100" in caplog.text


@pytest.mark.parametrize("has_a_fallback", [False, True])
def test_the_highest_step_goes_last_when_there_is_no_room(run, tmp_path, monkeypatch, has_a_fallback):
    fill(run, 100, 1, 2)
    room_for = 3
    monkeypatch.setattr(
        "shardckpt.run.space.is_short",
        lambda place, _: place.public != run or len(list(run.glob("*/manifest"))) >= room_for,
    )
    options = {"keep": 2, "fallback": tmp_path / "full too" if has_a_fallback else None}
    fill(run, 3, **options)
    assert steps(run) == [100, 2, 3]
    room_for = 2
    fill(run, 4, **options)
    assert steps(run) == [3, 4]


def test_deleting_never_follows_a_link(run, tmp_path):
    (other,) = fill(tmp_path / "other", 1, pin="best")
    (tmp_path / "debris").mkdir()
    (tmp_path / "debris/incomplete").touch()
    (tmp_path / "debris" / shards(other)[0].name).write_text("theirs")
    run.mkdir()
    (run / other.name).symlink_to(other)
    (run / "step-00000002").symlink_to(tmp_path / "debris")
    before = contents(other), contents(tmp_path / "debris")
    fill(run, 2, keep=1, pin="best")
    assert (contents(other), contents(tmp_path / "debris")) == before
    (other / "pin-best").unlink()
    fill(run, 3, keep=1, pin="best")
    assert names(run) == ["step-00000003"] and shardckpt.resume(state(), other.parent) == 1


def test_one_checkpoint_that_cannot_be_deleted_does_not_stop_pruning(run, monkeypatch, caplog):
    remove = LocalStorage.remove

    def refusing(storage, path):
        if path.endswith("step-00000001/manifest"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        remove(storage, path)

    fill(run, 1, 2)
    monkeypatch.setattr(LocalStorage, "remove", refusing)
    fill(run, 3, 4, keep=1)
    assert steps(run) == [1, 4] and "step-00000001 could not be deleted" in caplog.text
    fill(run, 5)
    with pytest.raises(shardckpt.StorageError, match="permission"):
        shardckpt.prune(run, keep=1)
    assert steps(run) == [1, 5]


@pytest.mark.parametrize("check", [shardckpt.verify, shardckpt.prune])
def test_a_note_of_damage_goes_once_the_checkpoint_verifies(run, check):
    _, newest = fill(run, 1, 2)
    flip(shards(newest)[0])
    assert shardckpt.resume(state(), run) == 1 and "damaged" in names(newest)
    flip(shards(newest)[0])
    check(run)
    assert [each.status for each in shardckpt.checkpoints(run)] == ["committed"] * 2


def test_a_pin_at_any_moment_of_a_deletion_holds_or_raises(monkeypatch):
    monkeypatch.setattr("shardckpt.run.pins.pause", lambda _: resume_pruning.set())
    outcomes = set()
    for at in range(1000):
        fill(run := (disk := Disk()) / "run", 1, 2)
        resume_pruning, count, outcome = threading.Event(), iter(range(1000)), []

        def pin(run=run, outcome=outcome, resume_pruning=resume_pruning):
            try:
                outcome.append(shardckpt.pin(run, step=1))
            except shardckpt.NotFoundError:
                outcome.append(None)
            resume_pruning.set()

        pinning = threading.Thread(target=pin)

        def before(*_, at=at, count=count, pinning=pinning, resume_pruning=resume_pruning):
            if threading.current_thread() is threading.main_thread() and next(count) == at:
                pinning.start()
                resume_pruning.wait()

        disk.before = before
        shardckpt.prune(run, keep=1)
        if pinning.ident is None:
            break
        pinning.join()
        assert steps(run) == ([1, 2] if outcome[0] else [2]), at
        outcomes.add(bool(outcome[0]))
    assert outcomes == {False, True}


@pytest.mark.parametrize("has_its_own", [False, True])
def test_two_runs_that_share_a_fallback_keep_to_their_own(tmp_path, monkeypatch, has_its_own, caplog):
    a, b, spare = (tmp_path / name for name in "abs")
    if has_its_own:
        fill(a, 1)
    in_the_fallback(a, spare, 50, monkeypatch)
    assert shardckpt.resume(state(), b, fallback=spare) == 0 and f"only checkpoints of {a}" in caplog.text
    for step in (50, 51):
        in_the_fallback(b, spare, step, monkeypatch, keep=1)
    assert [shardckpt.resume(state(), run, fallback=spare) for run in (a, b)] == [50, 51]
    fill(b, 52, fallback=spare, keep=1)
    assert names(spare) == ["step-00000050"] and steps(b, fallback=spare) == [52]


def as_of_1_0(fields):
    del fields["home"], fields["saved_for"]


def test_a_fallback_s_checkpoint_without_a_recorded_home_loads_as_ever(run, tmp_path, monkeypatch):
    rewrite_manifest(in_the_fallback(run, tmp_path / "spare", 7, monkeypatch), as_of_1_0)
    assert shardckpt.resume(state(), tmp_path / "moved", fallback=tmp_path / "spare") == 7


def needs_a_feature(fields):
    fields["requires"] = ["later-feature"]


def test_a_newer_release_s_checkpoint_is_listed_kept_and_counted_in_the_order(run):
    folders = fill(run, 1, 2, 3)
    rewrite_manifest(folders[2], needs_a_feature)
    assert [(each.status, each.sequence) for each in shardckpt.checkpoints(run)][2] == ("needs upgrade", 3)
    assert shardckpt.load(state(), run, step=2).step == 2
    for call in (lambda: shardckpt.resume(state(), run), lambda: shardckpt.read(run, step=3)):
        with pytest.raises(shardckpt.UnsupportedError, match="later-feature"):
            call()
    fill(run, 4, 5, keep=1)
    assert shardckpt.prune(run, keep=1, damaged=True) == [] and steps(run) == [3, 5]
    assert shardckpt.resume(state(), run) == 5 == shardckpt.checkpoints(run)[-1].sequence


def test_a_checkpoint_whose_order_is_unknown_stops_a_save_and_a_load_of_the_newest(run):
    rewrite_manifest(fill(run, 1, 2)[0], lambda _: None, version=2)
    shardckpt.api.session.reset_session()
    assert shardckpt.load(state(), run, step=2).step == 2
    for call in (lambda: fill(run, 3), lambda: shardckpt.resume(state(), run)):
        with pytest.raises(shardckpt.UnsupportedError, match="format 2"):
            call()
    assert shardckpt.prune(run, keep=1, damaged=True) == []
    assert {each.step: each.status for each in shardckpt.checkpoints(run)} == {1: "needs upgrade", 2: "committed"}


def test_copies_and_conversions_keep_the_metrics(run, tmp_path):
    fill(run, 1, metrics={"loss": 0.5})
    for call in (shardckpt.copy, shardckpt.convert):
        call(run, other := tmp_path / call.__name__, **({"to": "run"} if call is shardckpt.convert else {}))
        assert shardckpt.checkpoints(other)[0].metrics == {"loss": 0.5}


def test_keep_best_keeps_the_best_beside_the_newest_and_logs_each_deletion(run, caplog):
    caplog.set_level(logging.INFO)
    losses = [np.float32(3), torch.tensor([1.0]), float("nan"), 2, 5.0, 4.0]
    for step, loss in enumerate(losses, 1):
        fill(run, step, metrics={"loss": loss, "accuracy": step % 5}, keep_best={"min:loss": 2, "max:accuracy": 1})
    assert steps(run) == [2, 4, 6] and shardckpt.checkpoints(run)[0].metrics == {"loss": 1.0, "accuracy": 2}
    assert "step-00000005: it is not among those to keep (--keep 1 --keep-best min:loss=2" in caplog.text
    with pytest.raises(shardckpt.NotFoundError, match="metric los. They have accuracy, loss"):
        shardckpt.prune(run, keep_best="min:los")
    assert shardckpt.prune(run, keep_best="min:loss") == [run / "step-00000004"]
    fill(run, 7, metrics={"loss": 1}, keep=9, keep_best="min:los")
    assert "keep_best keeps nothing so far" in caplog.text


def test_a_selector_works_wherever_a_step_is_chosen(run, tmp_path):
    for step, loss in ((1, 0.5), (2, 0.1), (3, 0.7), (4, float("nan"))):
        fill(run, step, metrics={"val/loss": loss}, pin={1: True, 3: True, 4: "2"}.get(step, False))
    for number, (selector, step) in enumerate({"min:val/loss": 2, "max:val/loss": 3, "kept": 3, "2": 2}.items()):
        assert shardckpt.resume(state(), run, step=selector) == step == shardckpt.read(run, step=selector)["w"][0]
        assert shardckpt.copy(run, tmp_path / f"copy{number}", step=selector).step == step
        assert shardckpt.convert(run, tmp_path / f"{number}.pt", step=selector).step == step
        assert shardckpt.verify(run, step=selector).checked == (run / f"step-0000000{step}",)
    assert shardckpt.pin(run, step="min:val/loss", label="best") == shardckpt.unpin(run, step="best")
    for selector, error in {"absent": shardckpt.NotFoundError, "min:": shardckpt.UsageError}.items():
        with pytest.raises(error, match=selector):
            shardckpt.read(run, step=selector)


@pytest.mark.parametrize(
    "options",
    [{"metrics": bad} for bad in ([1], {"a": "1"}, {1: 1}, {"a": torch.ones(2)}, {"a": 1j}, {"\x1b": 1})]
    + [{"keep_best": bad} for bad in ("loss", {"min:loss": 0}, ["min:loss"], {"min:loss": None})],
    ids=repr,
)
def test_bad_metrics_are_refused_before_any_write(run, options):
    with pytest.raises(shardckpt.UsageError, match=next(iter(options))):
        fill(run, 1, **options)
    assert not run.exists()
