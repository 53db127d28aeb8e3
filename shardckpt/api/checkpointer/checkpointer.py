"""Checkpointer: resumes on entering, and decides at each step whether to save or to stop."""

import os
import signal
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any, cast

import torch

from shardckpt.api.checkpointer.agreement import Agreement, Decision, poll_seconds
from shardckpt.api.checkpointer.alarm import AUTO_FEWEST_SECONDS, Alarm, Reason
from shardckpt.api.checkpointer.boundaries import Boundaries
from shardckpt.api.checkpointer.durations import seconds_until
from shardckpt.api.checkpointer.local_tier import note_the_id, owed_steps, tier_for
from shardckpt.api.checkpointer.saves import Saves
from shardckpt.api.checkpointer.schedule import Every
from shardckpt.api.checkpointer.two_tiers import LOCAL_KEEP, TwoTiers
from shardckpt.api.checkpointer.uploads import Uploads
from shardckpt.api.load import LoadOptions, resume, resume_from_tiers
from shardckpt.api.one_for_all import on_the_run
from shardckpt.api.preemption import Preemption
from shardckpt.api.save import SaveOptions, checked_options, save_async
from shardckpt.api.session import current_session, wait
from shardckpt.api.teams import own_store, seconds_of, team_for
from shardckpt.arguments import checked
from shardckpt.errors import Preempted, UsageError
from shardckpt.nodes.spread import TierDir
from shardckpt.ranks.team import Team
from shardckpt.run.listing import Run
from shardckpt.run.numbers import step_number
from shardckpt.saving.options import checked_metrics
from shardckpt.storage.location import Location, PathLike, locate
from shardckpt.storage.node_local import NodeLocal
from shardckpt.text import log

_FOR_RESUMING = {"step", *LoadOptions.__annotations__}
_FOR_SAVING = {"overlap", "memory_budget", "device_budget", *SaveOptions.__annotations__} - {"metrics"}
_FOR_THE_LOCAL_TIER = _FOR_SAVING - {
    "keep",
    "keep_every",
    "keep_best",
    "pin",
    "fallback",
    "reuse_from",
    "wait_for_space",
}


class Checkpointer:
    """Entering resumes, and sets `start`. `step` saves in the background when that is due. Leaving waits for it.

    `every` is a number of steps, a duration, or "auto". With `local`, saves go to each machine's own disk, and those
    that are due by `every` are uploaded from there. Other options are those of `resume` and `save_async`.
    """

    def __init__(
        self,
        target: Any,
        dir: PathLike | NodeLocal,
        *,
        every: int | str | timedelta = "auto",
        until: int | None = None,
        deadline: float | str | timedelta | datetime | None = None,
        signals: Iterable[int] = (signal.SIGTERM,),
        local: PathLike | NodeLocal | None = None,
        local_every: int | str | timedelta | None = None,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - _FOR_RESUMING - _FOR_SAVING:
            raise TypeError(f"Checkpointer() got an unexpected keyword argument {min(unknown)!r}")
        own = checked({"every": every, "until": until, "deadline": deadline, "signals": signals})
        self._target, self._dir, self._options = target, dir, checked(options)
        self._write_options = checked_options(current_session(), self._options_among(_FOR_SAVING), dir)
        self._local = _checked_local(local, local_every, dir)

        self._every = Every.of(own["every"], "every")
        own |= checked({"local_every": "auto" if local_every is None else local_every})
        self._local_every = Every.of(own["local_every"], "local_every")
        self._until, self._keep_every = own["until"], self._options.get("keep_every")
        left = seconds_until(own["deadline"])
        self._deadline = None if left is None else time.monotonic() + left
        self._signals = Preemption(signals=own["signals"])
        self._exits: ExitStack | None = None

    def _options_among(self, names: set[str]) -> Any:
        return {name: value for name, value in self._options.items() if name in names}

    def __enter__(self) -> "Checkpointer":
        if self._exits:
            raise UsageError("This Checkpointer is in a `with` block already.")
        session = current_session()
        with team_for("Checkpointer", session.store_clients, self._options) as team:
            name = team.exchange(None, lambda _: f"shardckpt/checkpointer/{os.urandom(8).hex()}")
            tier = tier_for(self._write_options.places, self._local, team) if self._local else None
        self.start = self._step = self._resume(tier)
        self._boundaries = Boundaries(self._target, session.frameworks)
        self._is_first_rank = team.rank == 0
        self._calls = self._saved_at_call = 0
        seconds_to_agree = 4 * poll_seconds(team.size) if team.size > 1 else 0
        alarm = Alarm(self._every.seconds, self._deadline, lead=seconds_to_agree)
        direct = Saves(partial(save_async, self._target, **self._options_among(_FOR_SAVING)), self._dir, alarm)
        self._saves = self._two_tiers(tier, direct) if tier else direct
        self._could_save_at = time.monotonic()
        self._agreement: Agreement | None = None
        self._has_seen_metrics = False
        self._signals.is_caught = session.has_an_unanswered_signal
        session.has_an_unanswered_signal = False
        with ExitStack() as exits:
            if threading.current_thread() is threading.main_thread():  # which alone gets signals
                exits.enter_context(self._signals)
            if team.size > 1:
                store, timeout = own_store(session.store_clients), seconds_of(self._options.get("timeout"))
                self._agreement = Agreement(
                    store, name, (team.rank, team.size), timeout, self._reason, lambda: self._saves.is_busy
                )
            self._exits = exits.pop_all()
        return self

    def _resume(self, tier: TierDir | None) -> int:
        options = self._options_among(_FOR_RESUMING)
        if tier is None:
            return resume(self._target, self._dir, **options)
        return resume_from_tiers(self._target, self._dir, tier, **options)

    def _two_tiers(self, local: TierDir, direct: Saves) -> TwoTiers:
        session, durable = current_session(), self._write_options
        new_team = partial(team_for, "Checkpointer.step", session.store_clients, self._options)
        uploads = Uploads(local, durable, partial(_upload_team, self._options), session.workspace, direct.alarm)

        def take_over(location: Location) -> list[int]:
            note_the_id(durable.places, local.tier)
            return owed_steps(Run(location), local.tier, self.start, self._was_due)

        for step in on_the_run("Checkpointer", local, take_over, self._options):
            uploads.add(step, None)
        keep = min(LOCAL_KEEP, durable.retention.keep or LOCAL_KEEP)
        save_locally = partial(save_async, self._target, keep=keep, **self._options_among(_FOR_THE_LOCAL_TIER))
        local_saves = Saves(save_locally, local, Alarm(self._local_every.seconds, None, lead=0))
        return TwoTiers(local, local_saves, direct, uploads, durable.retention, new_team)

    def _was_due(self, step: int, seconds_since_the_last: float) -> bool:
        return self._is_due(step - 1, step) or seconds_since_the_last >= (self._every.seconds or AUTO_FEWEST_SECONDS)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._exits
        with self._exits:
            self._exits = None
            if self._agreement:
                self._agreement.close()
            # A save's error has been logged, and must not take the place of another.
            with suppress(*(() if kind in (None, SystemExit) else (Exception,))):
                self._saves.finish()
                wait()
            if self._signals.is_caught and kind is None:
                current_session().has_an_unanswered_signal = True
                log.warning(
                    "A signal came too late to stop this loop. A later Checkpointer will stop at its first step."
                )

    def step(self, step: int, *, metrics: Mapping[str, Any] | None = None, force: bool = False) -> bool:
        """Every rank calls it after each step, with the number of steps that are done. Returns whether a save began.

        After a signal, or near the deadline, it raises Preempted once this step is durable.
        """
        step = self._checked(step, force)
        if metrics is not None and not self._has_seen_metrics:
            self._has_seen_metrics = True
            _check_without_reading(metrics)
        before, self._step = self._step, step
        self._calls = self._agreement.count_call() if self._agreement else self._calls + 1
        is_due = force or (step > before and self._is_due(before, step))

        reason, decisions = self._reason_at_this_call()
        try:
            if not (is_due or reason or self._local_every.is_between(before, step)):
                return False
            self._saved_at_call = self._calls
            self._saves.begin(step, metrics, is_due or reason is Reason.STOP)
            self._could_save_at = time.monotonic()
        finally:
            if self._agreement and decisions:  # only now, or the alarm would ring for the same save again
                self._agreement.settled(decisions)

        if reason is Reason.STOP and step != self._until:
            self._saves.finish_now(is_in_a_hurry=True)
            log.warning("Step %d is saved, and the job stops, for a signal or its deadline.", step)
            raise Preempted(step)
        if self._is_the_last(before, step):
            self._saves.finish_now(is_in_a_hurry=False)
        return True

    def _reason_at_this_call(self) -> tuple[Reason, list[Decision]]:
        """What the clock or a signal asks for, and the ranks' decisions that say so. Both wait for a whole state."""
        if not self._boundaries.is_whole():
            return Reason.NONE, []
        now = time.monotonic()
        self._saves.note_step(now - self._could_save_at)
        self._could_save_at = now
        if self._agreement is None:
            return self._reason(), []
        if decisions := self._agreement.due():
            return max(map(self._reason_for, decisions)), decisions
        return Reason.NONE, []

    def _checked(self, step: Any, force: object) -> int:
        if type(step) is not int or type(force) is not bool:
            step = step_number(checked({"step": step, "force": force})["step"])
        if self._exits is None:
            raise UsageError("Call step() inside `with shardckpt.Checkpointer(...) as run:`.")
        if step is None or step < self._step:
            raise UsageError(
                f"The step has gone back from {self._step} to {step}. Begin the loop at run.start, which is "
                f"{self.start}, and pass the number of steps that are done."
            )
        return step

    def _is_due(self, before: int, step: int) -> bool:
        if self._every.is_between(before, step):
            return True
        if self._keep_every and step % self._keep_every == 0:
            return True
        return self._is_the_last(before, step)

    def _is_the_last(self, before: int, step: int) -> bool:
        return self._until is not None and before < self._until <= step

    def _reason(self) -> Reason:
        """This rank's own. The first rank's clock is the one that counts."""
        if self._signals.is_caught:
            return Reason.STOP
        return self._saves.reason(time.monotonic()) if self._is_first_rank else Reason.NONE

    def _reason_for(self, decision: Decision) -> Reason:
        is_needless = decision.reason is Reason.SAVE and self._saved_at_call > decision.since
        return Reason.NONE if is_needless else decision.reason


def _checked_local(local: PathLike | NodeLocal | None, local_every: object, dir: object) -> NodeLocal | None:
    if checked({"local": local})["local"] is None:
        if local_every is not None:
            raise UsageError("local_every= needs local=, the folder on each machine's own disk.")
        return None
    local = local if isinstance(local, NodeLocal) else NodeLocal(cast(PathLike, local))
    if isinstance(dir, NodeLocal) or locate(local.path).physical == locate(cast(PathLike, dir)).physical:
        raise UsageError("With local=, dir is another folder, which all ranks share.")
    return local


def _upload_team(options: Mapping[str, Any]) -> Team:
    team = team_for("upload", current_session().store_clients, options)
    team.name += "/upload"  # since it runs beside the saves
    return team


def _check_without_reading(metrics: Mapping[str, Any]) -> None:
    """At once, so that a wrong one does not cost the save after a signal. Reading a tensor would wait for its GPU."""
    given = checked({"metrics": metrics})["metrics"]
    checked_metrics({name: 0 if isinstance(x, torch.Tensor) and x.numel() == 1 else x for name, x in given.items()})
