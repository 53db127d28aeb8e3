"""A Trainer's run outlives a divergence, and its small files are checked and copied like its shards."""

import errno
import os
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.files import DAMAGE, contents, flip, names
from support.ranks import on_ranks
from support.runs import steps
from support.trees import assert_same

import shardckpt

transformers = pytest.importorskip("transformers")
from support.trainers import Trainer, TrainerMixin, build, train, weights  # noqa: E402

EITHER_WAY = pytest.mark.parametrize("own", [{}, {"async_save": True}], ids=["sync", "async"])


class Distilling(transformers.Trainer):
    teacher = None

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        teacher = torch.full((1000,), float(self.state.global_step))
        safetensors.torch.save_file({"teacher": teacher}, f"{output_dir}/teacher.safetensors")

    def _load_from_checkpoint(self, folder, model=None):
        super()._load_from_checkpoint(folder, model)
        self.teacher = safetensors.torch.load_file(f"{folder}/teacher.safetensors")["teacher"].clone()


class Ours(TrainerMixin, Distilling):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "late.txt").write_text("late")


def teacher_on_resume(output, wanted=True):
    (trainer := build(output, Ours, stop=5, save_steps=99)).train(resume_from_checkpoint=wanted)
    return trainer.teacher.unique().tolist()


@EITHER_WAY
@pytest.mark.parametrize("name", ["teacher.safetensors", "config.json", "late.txt"])
def test_B1_damage_beside_a_checkpoint_is_reported_kept_and_passed_over(run, own, name):
    train(run, kind=Ours, stop=4, own=own)
    assert shardckpt.verify(run).ok
    file, before = run / "checkpoint-4" / name, (run / "checkpoint-4" / name).read_bytes()
    for spoil in DAMAGE.values():
        file.write_bytes(before)
        spoil(file)
        (finding,) = shardckpt.verify(run).findings
        assert str(file) in finding.problem
    assert shardckpt.prune(run, keep=1) == []
    for call in (shardckpt.copy, lambda *paths: shardckpt.convert(*paths, to="trainer")):
        with pytest.raises(shardckpt.DamagedError, match=name):
            call(run, run.parent / "copied")
    assert teacher_on_resume(run) == [2]


def test_a_resume_finds_it_by_itself_and_says_how_to_accept_an_edit(run):
    train(run, kind=Ours, stop=2)
    (run / "checkpoint-2/late.txt").write_text("edited")
    with pytest.raises(shardckpt.DamagedError, match="late.txt has changed") as raised:
        teacher_on_resume(run)
    Path(str(raised.value).rpartition("empty file: ")[2]).write_bytes(b"")
    assert teacher_on_resume(run) == [2]


def test_the_state_file_is_reported_and_a_resume_writes_it_again(run):
    train(run, kind=Ours, stop=4)
    flip(run / "checkpoint-4/trainer_state.json", 40)
    assert not shardckpt.verify(run).ok
    assert teacher_on_resume(run) == [4] and shardckpt.verify(run).ok


class Editing(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        (folder / "config.json").write_text("{}")
        (folder / "generation_config.json").unlink()
        (folder / "upload.log").write_text("begun")


@EITHER_WAY
def test_what_a_callback_does_and_a_step_that_is_saved_again_are_no_damage(run, own):
    for seed in (1, 2):
        (run / "checkpoint-4/upload.log").unlink(missing_ok=True)
        (trainer := build(run, Ours, stop=4, own=own, seed=seed)).add_callback(Editing())
        trainer.train()
        assert shardckpt.verify(run).ok
    (run / "checkpoint-4/upload.log").write_text("done")
    assert shardckpt.verify(run).ok
    flip(run / "checkpoint-4/config.json")
    assert not shardckpt.verify(run).ok


@pytest.mark.parametrize("name", ["backup", "checkpoint-4"])
def test_a_copy_is_a_checkpoint_to_resume_from(tmp_path, run, name):
    train(run, kind=Ours, stop=4)
    for step in (2, 4):
        shardckpt.copy(run, tmp_path / name, step=step)
    assert shardckpt.verify(tmp_path / name).ok
    assert teacher_on_resume(tmp_path / "next", str(tmp_path / name)) == [4]

    shardckpt.copy(tmp_path / name, tmp_path / "restored")
    restored = contents(tmp_path / "restored/checkpoint-4")
    assert contents(run / "checkpoint-4").items() <= restored.items()


class Diverging(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 3:
            next(model.parameters()).data[0, 0] = float("nan")


@EITHER_WAY
def test_it_goes_on_from_the_last_finite_checkpoint(tmp_path, run, own, caplog):
    (diverged := build(run, stop=6, own=own, save_total_limit=1)).add_callback(Diverging())
    diverged.train()
    assert steps(run) == [2, 6]
    (resumed := build(run, own=own, save_total_limit=1)).train(resume_from_checkpoint=True)
    assert_same(weights(resumed), train(tmp_path / "stock", kind=transformers.Trainer)[0])
    assert "Going on from step 2" in caplog.text and steps(run) == [8]


def test_a_url_as_output_dir_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(shardckpt.UsageError, match="output_dir is a URL"):
        build("memory://bucket/out", Trainer)
    assert not contents(tmp_path)


def without_the_right_to_delete(run):
    def refuse(event, arguments):
        is_in_the_run = str(arguments[0] if arguments else "").startswith(str(run))
        if event in ("os.remove", "os.rename", "os.link") and is_in_the_run and os.path.lexists(arguments[0]):
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM), arguments[0])

    sys.addaudithook(refuse)
    train(run / "out", kind=Ours, stop=4)
    shardckpt.convert(run / "out", run / "exports/model.pt")
    return teacher_on_resume(run / "out")


@pytest.mark.slow
def test_a_mount_without_delete_or_rename_gets_all_files_once(run):
    assert on_ranks(0, without_the_right_to_delete, run) == [[4]] and shardckpt.verify(run / "out").ok
    assert {"config.json", "trainer_state.json"} <= set(names(run / "out/checkpoint-4"))
    assert [str(name) for name, data in contents(run / "exports").items() if data] == ["model.pt"]


def test_a_best_model_that_has_diverged_does_not_outlive_the_last_finite_one(run):
    later_is_better = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "step"}
    trainer = build(run, max_steps=4, save_total_limit=1, load_best_model_at_end=True, **later_is_better)
    trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
    trainer.add_callback(Diverging())
    trainer.train()
    assert steps(run) == [2, 4]
