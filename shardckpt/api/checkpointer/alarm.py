"""When the clock asks for a save, or for the end of the job. All times are those of time.monotonic."""

import math
import time
from enum import IntEnum

AUTO_FEWEST_SECONDS, _AUTO_BLOCKED_SHARE = 60, 0.01
_UNSEEN_SAVE_SECONDS, _EXIT_SECONDS = 600, 30  # at most; in a short job, a part of its time


class Reason(IntEnum):
    NONE = 0
    SAVE = 1
    STOP = 2


class Alarm:
    """`interval` is None to find it from the time that saves block, and infinite where saves go by steps."""

    def __init__(self, interval: float | None, deadline: float | None, lead: float) -> None:
        """`lead` is how long the ranks may take to agree."""
        now = time.monotonic()
        self._interval, self._deadline, self._lead = interval, deadline, lead
        self._span = 0.0 if deadline is None else max(0.0, deadline - now)
        self._longest_step = self._longest_save = 0.0
        self._steps_seen = 0
        self._save_at = now + (AUTO_FEWEST_SECONDS if interval is None else interval)
        self._stop_at = math.inf
        self.is_busy = False  # a save is being written
        self._set_the_stop()

    def reason(self, now: float) -> Reason:
        if now >= self._stop_at:
            return Reason.STOP
        return Reason.SAVE if now >= self._save_at and not self.is_busy else Reason.NONE

    def note_step(self, seconds: float) -> None:
        """The time between two moments at which the state could be saved. The first, with its warm-up, counts once."""
        self._steps_seen += 1
        if seconds > self._longest_step or self._steps_seen == 2:
            self._longest_step = seconds
            self._set_the_stop()

    def note_start(self, blocked: float) -> None:
        self.is_busy = True
        self._save_at = time.monotonic() + self._interval_after(blocked)

    def note_end(self, seconds: float, blocked_since_start: float) -> None:
        """With `overlap=True`, a save may block again after its call has returned."""
        self._longest_save = max(self._longest_save, seconds)
        self._set_the_stop()
        if self._interval is None:
            self._save_at += blocked_since_start / _AUTO_BLOCKED_SHARE
        self.is_busy = False

    def ring_now(self) -> None:
        self._save_at = -math.inf

    def _interval_after(self, blocked: float) -> float:
        return max(AUTO_FEWEST_SECONDS, blocked / _AUTO_BLOCKED_SHARE) if self._interval is None else self._interval

    def _set_the_stop(self) -> None:
        """There has to be time for the step under way and the next, for a save under way and the last, and to exit."""
        if self._deadline is not None:
            saves = 2.5 * self._longest_save or min(_UNSEEN_SAVE_SECONDS, self._span / 4)
            margin = 2 * self._longest_step + saves + self._lead + min(_EXIT_SECONDS, max(0.5, self._span / 20))
            self._stop_at = self._deadline - margin
