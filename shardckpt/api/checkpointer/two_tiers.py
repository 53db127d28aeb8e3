"""A Checkpointer's saves where it has a local tier: each goes there, and those that are due go on from there."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from typing import Any

from shardckpt.api.checkpointer.alarm import Alarm, Reason
from shardckpt.api.checkpointer.saves import FAILURES_IN_A_ROW, Saves
from shardckpt.api.checkpointer.uploads import Uploads
from shardckpt.errors import DamagedError, NotFoundError, StorageError
from shardckpt.nodes.spread import TierDir
from shardckpt.ranks.team import Team
from shardckpt.run.retention import Retention
from shardckpt.text import log

LOCAL_KEEP = 2
_MAY_PASS = (StorageError, DamagedError, NotFoundError)  # the last two of an upload's source


class _Route(IntEnum):
    LOCAL = 0
    UPLOADED = 1
    DIRECT = 2  # while the local tier fails


class TwoTiers:
    """It stands in for `Saves`. The first rank chooses each save's route, by its clock and its uploads."""

    def __init__(
        self,
        local: TierDir,
        local_saves: Saves,
        direct_saves: Saves,
        uploads: Uploads,
        retention: Retention,
        new_team: Callable[[], Team],
    ) -> None:
        self._local, self._local_saves, self._direct_saves = local, local_saves, direct_saves
        self._uploads, self._retention, self._new_team = uploads, retention, new_team
        self._alarm: Alarm = direct_saves.alarm  # for the durable folder
        self._route = _Route.LOCAL  # of the last save
        self._last: tuple[int, Mapping[str, Any] | None] = 0, None
        self._has_local_failed = self._is_owed = False

    @property
    def is_busy(self) -> bool:
        return self._local_saves.is_busy or (self._route is _Route.DIRECT and self._alarm.is_busy)

    def note_step(self, seconds: float) -> None:
        self._alarm.note_step(seconds)

    def reason(self, now: float) -> Reason:
        if (reason := self._alarm.reason(now)) is Reason.STOP:
            return reason
        if self.is_busy:
            return Reason.NONE
        is_owed = self._is_owed or (self._route is _Route.UPLOADED and self._local_saves.has_failed)
        if (is_owed and not self._alarm.is_busy) or self._fatal_failure():
            return Reason.SAVE
        return max(reason, self._local_saves.reason(now))

    def begin(self, step: int, metrics: Mapping[str, Any] | None, is_due: bool) -> None:
        """`is_due` for the durable folder, whatever the clock says."""
        self._settle_the_last()
        with self._new_team() as team:
            route = _Route(team.exchange(None, lambda _: int(self._choose(is_due))))
        self._route, self._last = route, (step, metrics)
        self._is_owed &= route is _Route.LOCAL
        if route is _Route.DIRECT:
            return self._direct_saves.begin(step, metrics, is_due)
        self._direct_saves.settle()
        self._local_saves.dir = replace(self._local, needed=self._uploads.steps)
        self._local_saves.begin(step, metrics, is_due)
        if route is _Route.UPLOADED:
            self._uploads.add(step, self._local_saves.last)

    def _settle_the_last(self) -> None:
        if self._local_saves.last:
            try:
                self._local_saves.finish()
            except StorageError:
                self._has_local_failed = True
                self._is_owed |= self._route is _Route.UPLOADED
            else:
                self._has_local_failed = False

    def _choose(self, is_due: bool) -> _Route:
        if failure := self._fatal_failure():
            self._uploads.failures = []
            raise failure
        if self._has_local_failed:  # perhaps for the room that they take
            self._uploads.drop_all_but(1)
        elif self._retention.keep and not self._retention.keep_best:
            self._uploads.drop_all_but(self._retention.keep)

        is_free = not self._uploads.steps
        if not (is_due or (self._is_owed and is_free) or self._alarm.reason(time.monotonic())):
            return _Route.LOCAL
        return _Route.DIRECT if self._has_local_failed and is_free else _Route.UPLOADED

    def _fatal_failure(self) -> Exception | None:
        failures = self._uploads.failures
        is_fatal = failures and (len(failures) >= FAILURES_IN_A_ROW or not isinstance(failures[-1], _MAY_PASS))
        return failures[-1] if is_fatal else None

    def finish_now(self, is_in_a_hurry: bool) -> None:
        """Returns once the step that has just begun is in the durable folder. The live state still is that step's."""
        self._settle_the_last()
        if is_in_a_hurry:
            self._uploads.drop_all_but(1)
        self._uploads.wait()
        if self._route is not _Route.DIRECT and (self._is_owed or self._uploads.failures):
            log.warning("Saving step %d straight to the durable folder.", self._last[0])
            self._uploads.failures = []
            self._is_owed = False
            self._route = _Route.DIRECT
            self._direct_saves.begin(*self._last, is_due=True)
        self._direct_saves.finish()

    def finish(self) -> None:
        """Raises where the last save that was due has not reached the durable folder."""
        try:
            with suppress(*(() if self._route is _Route.UPLOADED else (StorageError,))):
                self._local_saves.finish()
            self._direct_saves.finish()
        finally:
            self._uploads.close()
        if self._uploads.failures and self._route is not _Route.DIRECT:
            raise self._uploads.failures[-1]
