"""Deletes what retention does not keep, once it has looked afresh at all that the decision rests on."""

import random
from collections.abc import Iterable

from shardckpt.format import names
from shardckpt.host.workspace import Workspace
from shardckpt.run import claims
from shardckpt.run.folders import Committed, Folder
from shardckpt.run.listing import Run
from shardckpt.run.retention import Judgement, Retention, heirs
from shardckpt.run.verify import findings_in
from shardckpt.storage.explain import detail_of
from shardckpt.text import log

_PINS_CHECKED = 16  # at each save, so that one which another process has removed is noticed in time


class Pruning:
    """`step` is that of the save for which it prunes. The run's highest step is spared while it is above that."""

    def __init__(self, run: Run, retention: Retention, workspace: Workspace, step: int | None = None) -> None:
        self.run, self._retention, self._workspace, self._step = run, retention, workspace, step
        self.spared: Committed | None = None  # set by `surplus`
        self.failures: list[OSError] = []

    def debris(self) -> list[Folder]:
        """Without folders that were cleared already, and stay only for someone else's files."""
        return [
            folder
            for folder in self.run.debris
            if all(map(names.is_ours, folder.entries))
            or any(map(names.is_ours, folder.entries.keys() - {names.INCOMPLETE}))
        ]

    def confirm_damage(self, everywhere: bool) -> list[Folder]:
        """Reads each checkpoint that has a note of damage or, `everywhere`, any sign of it. Returns the damaged ones.

        One that proves intact loses its note, and counts again.
        """
        suspects = [f for f in self.run.committed if f.problem and (everywhere or names.DAMAGED in f.entries)]
        intact = [f for f in suspects if not f.needs_upgrade and not self._is_damaged(f)]
        self.run.replace({folder: folder.afresh() for folder in intact})
        return [*self.run.without_manifest, *(f for f in suspects if f not in intact and not f.needs_upgrade)]

    def surplus(self, coming: int = 0, prove: bool = False) -> list[Committed]:
        """With `prove`, the checkpoints that are to take its place are first read and found intact."""
        run = self.run
        if not self._retention.prunes:
            return []
        self._look_at_some_pins(coming)
        while not (reason := run.ambiguity()):
            judgement = self._retention.judge(run, coming)
            if not judgement.surplus:
                self.spared = None
                return []
            highest = self._highest()
            if self._is_confirmed(judgement, highest, prove):
                for folder in judgement.relied_on:
                    folder.make_durable()
                self.spared = highest if highest in judgement.surplus else None
                return [folder for folder in judgement.surplus if folder is not highest]
        log.warning("Nothing is pruned in %s: %s. Move or delete the ones that do not belong.", run.location, reason)
        return []

    def _look_at_some_pins(self, coming: int) -> None:
        run = self.run
        pinned = self._retention.judge(run, coming).pinned if any(folder.pins for folder in run.committed) else []
        run.look_afresh(random.SystemRandom().sample(pinned, min(len(pinned), _PINS_CHECKED)))

    def _is_confirmed(self, judgement: Judgement, highest: Committed | None, prove: bool) -> bool:
        """Whether all that it rests on has been seen afresh. If not, the run knows more now, and is judged again."""
        run = self.run
        if run.look_afresh([*judgement.surplus, *judgement.essential], closely=True):
            return False
        if run.look_afresh([*judgement.relied_on, *filter(None, [highest])]):
            return False
        if prove or self._rests_on_older(judgement.surplus):
            settled = [folder for folder in run.committed if folder in judgement.relied_on]
            if lost := [folder for folder in heirs(settled) if self._is_damaged(folder)]:
                run.leave_out(lost)
                return False
        return True

    def _is_damaged(self, folder: Committed) -> bool:
        return bool(findings_in(folder, self._workspace, check_stock=self.run.check_stock))

    def _highest(self) -> Committed | None:
        """A job that was relaunched without resume saves low steps, and must not cost the run its furthest one."""
        step = self._step
        above = [f for f in self.run.committed if step is not None and (f.step or 0) > step]
        above = [folder for folder in above if not (folder.problem or folder.parts.lacking)]
        return max(above, key=lambda folder: (not folder.summary.has_diverged, folder.step), default=None)

    def _rests_on_older(self, surplus: list[Committed]) -> bool:
        """Whether a full checkpoint is to go while the newest, which was just written, is only a partial one."""
        return bool(self.run.committed[0].summary.partial) and any(not folder.summary.partial for folder in surplus)

    def delete(self, folders: Iterable[Folder], reason: str, quiet_limit: float = claims.QUIET_SECONDS) -> list[Folder]:
        """Returns those that are gone. One that cannot be deleted does not keep the others."""
        gone = []
        for folder in folders:
            try:
                if self.run.delete(folder, quiet_limit):
                    log.info("Deleted %s: %s.", folder.location, reason)
                    gone.append(folder)
            except OSError as error:
                log.warning("%s could not be deleted: %s.", folder.location, detail_of(error))
                self.failures.append(error)
        self.run.leave_out(gone)
        return gone

    def delete_debris(self, folders: Iterable[Folder], quiet_limit: float = claims.QUIET_SECONDS) -> list[Folder]:
        return self.delete(folders, "it is left from a save or a deletion that never finished", quiet_limit)

    def delete_surplus(self, folders: Iterable[Folder]) -> list[Folder]:
        gone = self.delete(folders, f"it is not among those to keep ({self._retention.flags()})")
        if self.spared and self.spared not in gone:
            self.run.note_spared(self.spared)
        return gone
