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

_SHORT_SECONDS = 20e-6


class _SwitchInterval:
    def __init__(self) -> None:
        self._users: set[object] = set()
        self._lock = threading.RLock()  # a signal handler may save
        self._usual = self._ours = 0.0

    @contextmanager
    def shortened(self) -> Iterator[None]:
        user = object()
        try:
            with self._lock:
                if not self._users:
                    self._usual = sys.getswitchinterval()
                    sys.setswitchinterval(min(self._usual, _SHORT_SECONDS))
                    self._ours = sys.getswitchinterval()
                self._users.add(user)
            yield
        finally:
            with self._lock:
                self._users.discard(user)
                if not self._users:
                    self._restore()

    def _restore(self) -> None:
        """Unless the program has set another since. Python rounds down to microseconds, hence the half."""
        if sys.getswitchinterval() == self._ours:
            sys.setswitchinterval(self._usual + 0.5e-6)

    def begin_as_a_child(self) -> None:
        if self._users:
            self._restore()
        self._users, self._lock = set(), threading.RLock()


_interval = _SwitchInterval()
quick_handovers = _interval.shortened
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_interval.begin_as_a_child)


@contextmanager
def unhindered() -> Iterator[None]:
    """Planning makes many small objects and no cycles. Collections would walk the whole heap again and again."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        with quick_handovers():
            yield
    finally:
        if was_enabled:
            gc.enable()
