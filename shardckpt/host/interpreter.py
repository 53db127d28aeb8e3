"""Two settings of Python's that hold while shardckpt is at work: a short wait for the GIL, and no garbage collection.

A thread that returns from a read, a copy or a hash waits for Python's switch interval, 5 ms, if another runs Python
code. That is a hundred times as long as the call took. The same holds for a training loop that returns from a kernel
while a background save plans. A short interval costs nothing where no thread waits.
"""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SHORT_MICROSECONDS = 20


class _SwitchInterval:
    """Ctrl-C, or a signal handler that saves, may come between any two lines."""

    def __init__(self) -> None:
        self._users: set[object] = set()
        self._lock = threading.RLock()
        self._usual: int | None = None  # while ours is in its place

    @contextmanager
    def shortened(self) -> Iterator[None]:
        user = object()
        try:
            with self._lock:
                self._users.add(user)
                if len(self._users) == 1 and _microseconds() > _SHORT_MICROSECONDS:
                    self._usual = _microseconds()
                    _set_microseconds(_SHORT_MICROSECONDS)
            yield
        finally:
            with self._lock:
                self._users.discard(user)
                if not self._users:
                    self._restore()

    def _restore(self) -> None:
        """Unless the program has set another since."""
        usual, self._usual = self._usual, None
        if usual and _microseconds() == _SHORT_MICROSECONDS:
            _set_microseconds(usual)

    def begin_as_a_child(self) -> None:
        self._restore()
        self._users = set()
        self._lock = threading.RLock()


def _microseconds() -> int:
    return round(sys.getswitchinterval() * 1e6)


def _set_microseconds(count: int) -> None:
    sys.setswitchinterval((count + 0.5) / 1e6)  # Python rounds down


_interval = _SwitchInterval()
quick_handovers = _interval.shortened
_pauses: set[object] = set()  # the calls that have turned the collector off


@contextmanager
def unhindered() -> Iterator[None]:
    """Planning makes many small objects and no cycles. Collections would walk the whole heap again and again."""
    pause = object()
    try:
        if gc.isenabled():  # otherwise whoever has turned it off also turns it on, perhaps at this very moment
            _pauses.add(pause)
            gc.disable()
        with quick_handovers():
            yield
    finally:
        if pause in _pauses:
            gc.enable()
            _pauses.discard(pause)


def _begin_as_a_child() -> None:
    """A worker that is forked during a call, as by a loader's `state_dict`, never comes to that call's end."""
    _interval.begin_as_a_child()
    if _pauses:
        gc.enable()
        _pauses.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_as_a_child)
