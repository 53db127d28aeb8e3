"""A Checkpointer's background saves, one after another, and what becomes of their failures."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from shardckpt.api.checkpointer.alarm import Alarm
from shardckpt.errors import StorageError
from shardckpt.saving.commit.transaction import SaveResult
from shardckpt.storage.location import PathLike
from shardckpt.storage.node_local import NodeLocal
from shardckpt.text import log

FAILURES_IN_A_ROW = 3


class Saves:
    """All ranks meet a failure at the same call: when the next save begins, or at the end."""

    def __init__(self, save_async: Callable[..., Future[SaveResult]], dir: PathLike | NodeLocal, alarm: Alarm) -> None:
        self._save_async, self.dir, self.alarm = save_async, dir, alarm
        self.reason, self.note_step = alarm.reason, alarm.note_step
        self.last: Future[SaveResult] | None = None
        self.has_failed = False  # the last one that has ended
        self._failures = 0  # in a row, before the last

    @property
    def is_busy(self) -> bool:
        return self.alarm.is_busy

    def begin(self, step: int, metrics: Mapping[str, Any] | None, is_due: bool) -> None:
        start = time.monotonic()
        self.settle()
        called = time.monotonic()
        self.alarm.is_busy, self.has_failed = True, False
        try:
            self.last = self._save_async(self.dir, step=step, metrics=metrics)
        except BaseException:
            self.alarm.is_busy = False
            raise
        self.alarm.note_start(time.monotonic() - start)
        self.last.add_done_callback(partial(self._note_end, time.monotonic() - called))

    def finish(self) -> None:
        """Returns once the last is durable."""
        if last := self.last:
            self.last = None
            last.result()

    def finish_now(self, is_in_a_hurry: bool) -> None:
        """Inside `step()`, at the end of the job. With one tier, only a signal or the deadline makes it wait."""
        if is_in_a_hurry:
            self.finish()

    def settle(self) -> None:
        if not self.last:
            return
        try:
            self.finish()
        except StorageError:
            self._failures += 1
            if self._failures >= FAILURES_IN_A_ROW:
                self._failures = 0
                raise
        else:
            self._failures = 0

    def _note_end(self, blocked_at_the_call: float, future: Future[SaveResult]) -> None:
        error = future.exception()  # so no other call raises it
        self.has_failed = error is not None
        if error is None:
            result = future.result()
            return self.alarm.note_end(result.seconds, max(0, result.blocked_seconds - blocked_at_the_call))
        if isinstance(error, StorageError) and self._failures + 1 < FAILURES_IN_A_ROW:
            log.warning("Training goes on. The next save that is due will try again.")
        else:
            self.alarm.ring_now()  # which has all ranks raise it at one step
        self.alarm.note_end(0, 0)
