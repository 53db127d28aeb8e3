"""Random histories of save, crash, damage, pin, prune and resume, against a list of what must be loadable."""

from contextlib import suppress
from dataclasses import dataclass

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support.disk import Disk, Killed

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

    @property
    def run(self):
        return self.disk / "run"

    @property
    def intact(self):
        return [saved for saved in self.saves if saved.intact]

    def state(self, value, nan=False):
        weight = torch.nn.Parameter(torch.full((9,), float("nan") if nan else float(value)))
        base = torch.nn.Parameter(torch.ones(9), requires_grad=False)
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
        result = shardckpt.save(self.state(value, nan), self.run, step=step, keep=keep, compress=compress, **options)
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
        unmarked = "incomplete" not in entries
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
    def resume_gives_the_newest_intact(self):
        target = self.state(0)
        run = self.disk.after_kill() / "run"  # a copy, so that the run itself does not learn of its damage
        if self.saves and not self.intact:
            with pytest.raises(shardckpt.DamagedError):
                shardckpt.resume(target, run)
        else:
            newest = self.intact[-1] if self.intact else Saved("", 0, 0)
            assert (shardckpt.resume(target, run), target["value"].unique().item()) == (newest.step, newest.value)


TestRun = Run.TestCase
TestRun.settings = settings(
    max_examples=100, stateful_step_count=15, phases=[Phase.generate]
)  # shrinking takes minutes
