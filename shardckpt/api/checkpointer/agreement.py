"""Finds a call of `step()` at which all ranks can save, while they train on. It uses no collective.

A thread on each rank watches the store. When any rank has a reason, each promises the number of a call that it will
not go past before the answer is there. The answer is the highest of those, and all save at the call after it. A promise
leaves room for the time that this takes, so a rank seldom has to wait, and then only for the others' threads.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from shardckpt.api.checkpointer.alarm import Reason
from shardckpt.errors import RankError
from shardckpt.ranks.messages import from_wire, to_wire

_QUICK_POLL_SECONDS, _QUICK_POLLS = 0.03, 12


class Promise(NamedTuple):
    calls: int  # that the rank has made
    limit: int
    reason: int
    is_busy: bool


class Decision(NamedTuple):
    after: int  # it holds from the next call on
    reason: Reason
    since: int  # a save that began after this call has made it needless, unless the job is to stop


def poll_seconds(ranks: int) -> float:
    return 0.25 + ranks / 2000


class Agreement:
    """`reason` and `is_busy` tell what this rank knows, and are called on its thread."""

    def __init__(
        self,
        store: Any,
        name: str,
        place: tuple[int, int],
        timeout: float,
        reason: Callable[[], Reason],
        is_busy: Callable[[], bool],
    ) -> None:
        self._store, self._name, self._timeout = store, name, timeout
        self._rank, self._size = place
        self._reason, self._is_busy = reason, is_busy
        self._changed = threading.Condition()
        self._calls = 0
        self._limit: int | None = None  # while a promise is open
        self._decisions: list[Decision] = []
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="shardckpt-agreement", daemon=True)
        self._thread.start()

    def count_call(self) -> int:
        with self._changed:
            if self._limit is not None and self._calls >= self._limit:
                if not self._changed.wait_for(lambda: self._limit is None or self._calls < self._limit, self._timeout):
                    raise RankError(
                        f"Waited {self._timeout:g} s for the ranks to agree on a save: one has died or stalled."
                    )
            self._calls += 1
            return self._calls

    def due(self) -> list[Decision]:
        """Those that hold at the present call, until they are `settled`."""
        if not self._decisions:
            return []
        return [each for each in self._decisions if each.after < self._calls]

    def settled(self, decisions: list[Decision]) -> None:
        with self._changed:
            self._decisions = [each for each in self._decisions if each not in decisions]

    def close(self) -> None:
        self._is_over.set()
        self._thread.join()

    def _watch(self) -> None:
        try:
            with suppress(RuntimeError):  # the store has gone, which the next save reports
                self._take_part()
                self._store.set(f"{self._name}/left", "")
        finally:
            self._decide(None)

    def _take_part(self) -> None:
        number, rate = 0, _Rate(self._calls)
        while not self._is_over.wait(poll_seconds(self._size)):
            key, reason = f"{self._name}/{number}", self._reason()
            ahead = int(rate.per_second(self._calls) * (poll_seconds(self._size) + 4 * _QUICK_POLL_SECONDS))
            if reason > max((each.reason for each in self._decisions), default=Reason.NONE):
                for each in (f"{key}/stop", key) if reason is Reason.STOP else (key,):
                    self._store.set(each, "")
            elif not self._store.check([key]):
                continue
            if self._store.check([f"{key}/stop"]):  # which is urgent, and the steps may become slower
                ahead = 0
            with self._changed:
                self._limit = self._calls + ahead
                promise = Promise(self._calls, self._limit, int(reason), self._is_busy())
            if (decision := self._answer(number, promise)) is None:
                return
            self._decide(decision)
            number += 1

    def _answer(self, number: int, promise: Promise) -> Decision | None:
        """None once a rank has left the block, after which there is no step for all to save at."""
        store, key = self._store, f"{self._name}/{number}"
        store.set(f"{key}/{self._rank}", to_wire(tuple(promise)))
        if store.add(f"{key}/count", 1) == self._size:
            self._give_the_answer(number)

        polls = 0
        while not store.check([f"{key}/answer"]):
            polls += 1
            if polls % (2 * _QUICK_POLLS) == _QUICK_POLLS and store.check([f"{self._name}/left"]):
                if not store.check([f"{key}/answer"]):
                    return None
            elif self._is_over.wait(_QUICK_POLL_SECONDS if polls <= _QUICK_POLLS else poll_seconds(self._size)):
                return None
        after, reason, since = from_wire(store.get(f"{key}/answer"))
        store.delete_key(f"{key}/{self._rank}")
        return Decision(after, Reason(reason), since)

    def _give_the_answer(self, number: int) -> None:
        """For the rank whose promise has come last."""
        store, key = self._store, f"{self._name}/{number}"
        sent = store.multi_get([f"{key}/{rank}" for rank in range(self._size)])
        decision = _decision([Promise(*from_wire(each)) for each in sent])
        store.set(f"{key}/answer", to_wire(tuple(decision)))
        if number:  # all have read the last answer by now
            for ending in ("", "/stop", "/count", "/answer"):
                store.delete_key(f"{self._name}/{number - 1}{ending}")

    def _decide(self, decision: Decision | None) -> None:
        with self._changed:
            if decision and decision.reason:
                self._decisions = [*self._decisions, decision]
            self._limit = None
            self._changed.notify_all()


def _decision(promises: list[Promise]) -> Decision:
    reason = Reason(max(each.reason for each in promises))
    if reason is Reason.SAVE and any(each.is_busy for each in promises):
        reason = Reason.NONE  # so that it blocks nothing. The alarm will ring again.
    return Decision(max(each.limit for each in promises), reason, min(each.calls for each in promises))


class _Rate:
    def __init__(self, calls: int) -> None:
        self._last = calls, time.monotonic()

    def per_second(self, calls: int) -> float:
        """Since it was last asked. One call in that time says nothing of a rate."""
        before, then = self._last
        now = time.monotonic()
        self._last = calls, now
        return max(0, calls - before - 1) / (now - then)
