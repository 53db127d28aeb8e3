"""follow and add_metrics, for an evaluator that runs beside the training."""

import errno
import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from shardckpt.api.one_for_all import as_message, checkpoint_from
from shardckpt.api.session import current_session, session_after_saves_to
from shardckpt.arguments import checked, checking
from shardckpt.errors import DamagedError, UsageError
from shardckpt.format import limits
from shardckpt.format.manifest import later_metrics_bytes
from shardckpt.ranks.team import Team
from shardckpt.run import later_metrics
from shardckpt.run.folders import Checkpoint, Committed
from shardckpt.run.listing import Run
from shardckpt.run.pins import add_note
from shardckpt.run.readers import holding
from shardckpt.run.scanning import RememberingScanner
from shardckpt.run.selectors import again_if_pruned, one_checkpoint, selector
from shardckpt.run.trainer.output import run_at
from shardckpt.saving.options import checked_metrics
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, PathLike, StorageOptions, locate
from shardckpt.text import log

_LONGEST_PAUSE_SECONDS, _ROUND_SECONDS = 5, 60


def follow(
    dir: PathLike,
    *,
    timeout: float | timedelta | None = None,
    fallback: PathLike | None = None,
    storage_options: StorageOptions = None,
    group: Any = None,
    alone: bool = False,
) -> Iterator[Checkpoint]:
    """Yields the run's newest checkpoint whenever that is a new one. It ends after `timeout` seconds without any.

    What it has yielded is not pruned until the next is asked for, or this process has gone. All ranks of a job make
    the same calls, and get the same checkpoints.
    """
    is_zero = isinstance(timeout, int | float | timedelta) and not timeout
    places = checked({"dir": dir, "fallback": fallback, "storage_options": storage_options})
    checked({"timeout": None if is_zero else timeout, "group": group, "alone": alone})
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    watch = _Watch(locate(places["dir"]), locate(places["fallback"]) if fallback else None)
    return watch.each_new_one(math.inf if seconds is None else seconds, {"group": group, "alone": alone})


def _team(options: Mapping[str, Any]) -> Team:
    if "torch.distributed" not in sys.modules:
        return Team()
    from shardckpt.api.teams import team_for  # which imports torch, and a script that only submits jobs does without

    return team_for("follow", current_session().store_clients, options)


class _Watch:
    def __init__(self, location: Location, fallback: Location | None) -> None:
        self._location, self._fallback = location, fallback
        self._scanner = RememberingScanner()
        self._seen: set[bytes] = set()
        self._can_hold = True

    def each_new_one(self, timeout: float, team_options: Mapping[str, Any]) -> Iterator[Checkpoint]:
        """The first rank looks, in rounds that end before the others would give it up."""
        with ExitStack() as hold:
            since = time.monotonic()
            while True:
                with _team(team_options) as team:
                    found = team.exchange(None, partial(self._next, hold, since, timeout))
                if found is None:
                    return
                if found:
                    yield checkpoint_from(found)
                    since = time.monotonic()

    def _next(self, hold: ExitStack, since: float, timeout: float, _: object) -> dict[str, Any] | None:
        """Empty where there is none yet, and None once the time is up."""
        hold.close()  # all ranks are done with the last
        round_ends = time.monotonic() + _ROUND_SECONDS
        while time.monotonic() < round_ends:
            with explaining(f"follow {self._location}"):
                if folder := self._held_newest(hold):
                    return as_message(folder.describe())
            if (waited := time.monotonic() - since) >= timeout:
                return None
            time.sleep(min(0.02 + waited / 20, _LONGEST_PAUSE_SECONDS, timeout - waited))
        return {}

    def _held_newest(self, hold: ExitStack) -> Committed | None:
        committed = self._committed()
        at = next((at for at, each in enumerate(committed) if not each.may_change_soon), None)
        if at is None or committed[at].summary.digest in self._seen:
            return None
        now = committed[at].afresh()
        if not isinstance(now, Committed) or now.may_change_soon:
            self._scanner.forget(committed[at].location)
            self._seen.update([committed[at].summary.digest] if now.problem else ())
            return None
        self._seen.update(each.summary.digest for each in (now, *committed[at:]))
        try:
            self._hold(now, hold)
        except (DamagedError, FileNotFoundError):  # it has been pruned, so there is a newer one
            return None
        return now

    def _committed(self) -> list[Committed]:
        places = [self._location, *filter(None, [self._fallback])]
        for place in places:
            self._scanner.arrive(place)
            self._scanner.leave(place)
        run = Run(self._location, self._fallback, self._scanner)
        return (run if run.folders else run_at(self._location, self._fallback, closely=False)).committed

    def _hold(self, folder: Committed, hold: ExitStack) -> None:
        try:
            if self._can_hold:
                hold.enter_context(holding(folder))
        except OSError as error:
            if not (isinstance(error, PermissionError) or error.errno == errno.EROFS):
                raise
            self._can_hold = False
            log.warning("This process may not write to %s, so what it reads there may be pruned.", self._location)


@checking
def add_metrics(
    dir: PathLike,
    *,
    step: int | str | None = None,
    metrics: Mapping[str, Any],
    fallback: PathLike | None = None,
    storage_options: StorageOptions = None,
) -> Path | str:
    """Records a later score of a checkpoint, in the place of any of that name. Returns its folder."""
    location = locate(dir)
    spare = locate(fallback) if fallback else None
    scores = checked_metrics(metrics)
    history = session_after_saves_to(location, spare).runs

    def add_to_one(picked: list[Committed]) -> Path | str:
        picked.append(folder := one_checkpoint(run_at(location, spare, closely=False), selector(step)))
        folder.manifest_bytes()  # which a checkpoint of the stock Trainer's has none of
        if len({**folder.metrics, **scores}) > limits.METRICS:
            raise UsageError(f"A checkpoint has up to {limits.METRICS} metrics, and {folder.location} would have more.")
        add_note(folder, later_metrics.new_name(), later_metrics_bytes(scores))
        history.scanner.forget(folder.location)
        return folder.location.public

    with explaining(f"add metrics in {location}"):
        return again_if_pruned(add_to_one)
