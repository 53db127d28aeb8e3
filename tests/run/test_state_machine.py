"""Random histories of a run, against a list of what must be loadable.

It saves, crashes, diverges, is damaged, pinned, pruned, synced, copied, restored and branched, overlaps with another
job, and loses the right to delete.
"""

import copy
import errno
from contextlib import suppress
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support.disk import Disk, Killed
from support.runs import overlap

import shardckpt
from shardckpt.api.session import reset_session

pytestmark = [pytest.mark.usefixtures("one_writer"), pytest.mark.slow]
steps, keeps = st.integers(1, 4), st.none() | st.integers(1, 3)
losses, rarely = st.none() | st.integers(0, 5), st.sampled_from([False, False, False, True])


@dataclass
class Saved:
    folder: str
    step: int
    value: int
    intact: bool = True
    acknowledged: bool = True
    loss: int | None = None
    nan: bool = False
    pinned: bool = False


class Run(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.disk, self.saves, self.values = Disk(), [], iter(range(1, 1000))
        self.backups, self.branches = [], {}

    @property
    def run(self):
        return self.disk / "run"

    @property
    def intact(self):
        return [saved for saved in self.saves if saved.intact]

    def state(self, value, nan=False):
        weight = torch.nn.Parameter(torch.full((9,), float("nan") if nan else float(value)))
        base = torch.nn.Parameter(torch.full((9,), float(value > 0)), requires_grad=False)  # a blank one mends nothing
        return {"value": torch.full((9,), value), "weight": weight, "base": base}

    def forget_pruned(self, keep, step=None, keep_best=False):
        """Checks what must stay. The run may not know that some of those it kept are damaged."""
        listed = {each.path.name for each in shardckpt.checkpoints(self.run) if each.status != "incomplete"}
        must_stay = self.saves if keep is None else [saved for saved in self.saves[-keep:] if saved.intact]
        must_stay = must_stay + self.intact[-1:] + [saved for saved in self.saves if saved.pinned]
        without_nan = [saved for saved in self.saves if not saved.nan]
        scored = [saved for saved in reversed(without_nan) if saved.loss is not None and keep_best]
        above = [saved for saved in reversed(self.saves) if step is not None and saved.step > step]
        spared = [
            *without_nan[-1:],
            *sorted(scored, key=lambda saved: saved.loss)[:1],
            *sorted(above, key=lambda saved: (saved.nan, -saved.step))[:1],
        ]
        assert all(saved.folder in listed for saved in must_stay + [saved for saved in spared if saved.intact])
        self.saves = [saved for saved in self.saves if saved.folder in listed]

    @rule(step=steps, keep=keeps, compress=st.booleans(), loss=losses, nan=rarely, keep_best=st.booleans())
    def save(self, step, keep, compress, loss, nan, keep_best):
        value, keep_best = next(self.values), keep_best and keep is not None
        options = {"metrics": {} if loss is None else {"loss": loss}, "keep_best": "min:loss" if keep_best else None}
        options |= {"keep": keep, "compress": compress, "fallback": self.disk / "spare"}
        result = shardckpt.save(self.state(value, nan), self.run, step=step, **options)
        self.saves.append(Saved(result.path.name, step, value, loss=loss, nan=nan))
        self.forget_pruned(keep, step, keep_best)
        beside = keep_best + nan + any(saved.step > step for saved in self.saves)
        assert keep is None or sum(not saved.pinned for saved in self.intact) <= keep + self.crashes + beside

    @precondition(lambda self: self.intact)
    @rule(which=st.integers(0, 9), pinned=st.booleans())
    def pin_from_another_process(self, which, pinned):
        saved = self.intact[which % len(self.intact)]
        file = self.run / saved.folder / "pin-kept"
        file.touch() if pinned else file.remove()
        file.parent.sync()
        saved.pinned = pinned

    @rule()
    def restart(self):
        reset_session()

    def save_plainly(self, step, **options):
        value = next(self.values)
        self.saves.append(
            Saved(shardckpt.save(self.state(value), self.run, step=step, **options).path.name, step, value)
        )

    @rule(step=steps)
    def sync_in_mid_save(self, step):
        """The run goes on in a mirror, from which nothing was deleted."""
        images = []
        self.save_plainly(step, progress=lambda *_: images.append(self.disk.after_kill()))
        path = f"/run/{self.saves[-1].folder}"
        folder, early = self.disk.node(path), images[0].node(path)
        for name in early.entries.keys() - folder.entries.keys():
            folder.set(name, copy.copy(early.entries[name]))

    @rule(step=steps, other_step=steps, keep=st.integers(1, 3))
    def overlap_with_another_job(self, step, other_step, keep):
        overlap(self.disk, lambda: self.save_plainly(step), lambda: self.save_plainly(other_step))
        for _ in range(keep):  # until then neither is the newer
            self.save_plainly(4, keep=keep)
        self.forget_pruned(keep, 4)

    @rule(step=steps, is_killed=st.booleans())
    def save_without_the_right_to_delete(self, step, is_killed):
        def refuse(operation, path):
            if operation == "remove" and self.disk.node(path):
                raise PermissionError(errno.EPERM, "Operation not permitted", path)

        def kill(*_):
            raise Killed

        self.disk.before = refuse
        if is_killed:
            with pytest.raises(Killed):
                self.save_plainly(step, progress=kill)
        self.save_plainly(step, keep=1)
        self.disk.heal()

    @precondition(lambda self: self.saves and self.saves[-1].intact)
    @rule()
    def back_up(self):
        newest = self.saves[-1]
        folder = shardckpt.copy(self.run, self.disk / "backup").path.name
        if all(each.value != newest.value for each in self.backups):
            self.backups.append(replace(newest, folder=folder))
        listed = {each.path.name: each.pins for each in shardckpt.checkpoints(self.disk / "backup")}
        assert listed.keys() == {each.folder for each in self.backups} and (listed[folder] or not newest.pinned)
        assert self.value_in(self.disk / "backup") == self.backups[-1].value

    @precondition(lambda self: self.backups)
    @rule(which=st.integers(0, 9))
    def restore(self, which):
        chosen = self.backups[which % len(self.backups)]
        self.disk.root.set("run", None)
        reset_session()
        restored = shardckpt.copy(self.disk / "backup" / chosen.folder, self.run).path.name
        pinned = bool(shardckpt.checkpoints(self.run)[0].pins)
        self.saves = [replace(chosen, folder=restored, pinned=pinned, acknowledged=True)]

    @precondition(lambda self: self.saves and self.saves[-1].intact)
    @rule(step=steps)
    def branch_into_the_shared_fallback(self, step):
        name, value = f"branch{len(self.branches)}", next(self.values)
        shardckpt.copy(self.run, self.disk / name)

        def refuse(operation, path):
            if operation == "make_folder" and path.startswith(f"/{name}/"):
                raise OSError(errno.EROFS, "Read-only file system", path)

        self.disk.before = refuse
        shardckpt.save(self.state(value), self.disk / name, step=step, fallback=self.disk / "spare", keep=1)
        self.disk.heal()
        self.branches[name] = value

    def value_in(self, run, **options):
        return shardckpt.read(run, **options)["value"].unique().item()

    @invariant()
    def each_branch_keeps_its_own(self):
        for name, value in self.branches.items():
            assert self.value_in(self.disk / name, fallback=self.disk / "spare") == value

    crashes = 0

    @rule(step=steps, keep=keeps, at=st.integers(0, 90), outcome=st.integers(0, 50))
    def crash_while_saving(self, step, keep, at, outcome):
        value = next(self.values)
        self.disk.fail(at, Killed, for_good=True)
        with suppress(Killed):
            shardckpt.save(self.state(value), self.run, step=step, keep=keep)
        images = [self.disk.after_kill(), *self.disk.after_power_cuts()]
        self.disk = images[outcome % len(images)]
        self.crashes += 1
        listed = []
        with suppress(shardckpt.NotFoundError):
            listed = [each.path.name for each in shardckpt.checkpoints(self.run) if each.status != "incomplete"]
        # A commit that a kill cut off was never acknowledged, so a later power cut may still take it.
        self.saves = [saved for saved in self.saves if saved.acknowledged or saved.folder in listed]
        known = {saved.folder for saved in self.saves}
        self.saves += [Saved(folder, step, value, acknowledged=False) for folder in listed if folder not in known]
        if self.saves:
            self.forget_pruned(keep, step)

    @precondition(lambda self: self.intact)
    @rule(which=st.integers(0, 9), file=st.integers(0, 9))
    def damage(self, which, file):
        entries = self.disk.node(f"/run/{self.intact[which % len(self.intact)].folder}").entries
        unmarked = "incomplete" not in entries or "committed" in entries
        files = [node for name, node in entries.items() if node.data and (unmarked or name != "manifest")]
        victim = files[file % len(files)]
        victim.data = victim.durable = victim.data[:-1] + bytes([victim.data[-1] ^ 1])
        victim.version = -victim.version
        for saved in self.saves:
            saved.intact &= victim not in self.disk.node(f"/run/{saved.folder}").entries.values()

    @precondition(lambda self: self.saves)
    @rule(keep=st.integers(1, 3))
    def prune(self, keep):
        shardckpt.prune(self.run, keep=keep)
        self.forget_pruned(keep)

    @invariant()
    def resume_gives_the_newest_that_is_intact_and_finite(self):
        target = self.state(0)
        run = self.disk.after_kill() / "run"  # a copy, so that the run itself does not learn of its damage
        if self.saves and not self.intact:
            with pytest.raises(shardckpt.DamagedError):
                shardckpt.resume(target, run)
        else:
            newest = [Saved("", 0, 0), *self.intact, *(saved for saved in self.intact if not saved.nan)][-1]
            step = shardckpt.resume(target, run, fallback=run.parent / "spare")
            assert (step, target["value"].unique().item()) == (newest.step, newest.value)


TestRun = Run.TestCase
TestRun.settings = settings(
    max_examples=100, stateful_step_count=15, phases=[Phase.generate]
)  # shrinking takes minutes
