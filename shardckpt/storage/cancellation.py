"""Lets the thread that started some work cut short its helpers' waits."""

import threading
import time

_thread = threading.local()


class Cancelled(BaseException):
    """Unwinds a thread whose work was called off."""


def obey(stop: threading.Event) -> None:
    """From now on, this thread's pauses end with Cancelled once `stop` is set."""
    _thread.stop = stop


def pause(seconds: float) -> None:
    stop = getattr(_thread, "stop", None)
    if stop is None:
        time.sleep(seconds)
    elif stop.wait(seconds):
        raise Cancelled


def check() -> None:
    stop = getattr(_thread, "stop", None)
    if stop is not None and stop.is_set():
        raise Cancelled
