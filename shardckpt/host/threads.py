"""Starting threads and waiting for them, so that none works on after Ctrl-C has ended its call."""

import threading
from collections.abc import Callable

from shardckpt.host.interpreter import quick_handovers
from shardckpt.storage import cancellation


class Latch:
    """Opens once. Ctrl-C can leave an Event's lock held for good, which cannot happen to this."""

    def __init__(self) -> None:
        self.is_open = False
        self._held_until_then = threading.Lock()
        self._held_until_then.acquire()

    def open(self) -> None:
        """Call it from one thread at a time."""
        if not self.is_open:
            self.is_open = True
            self._held_until_then.release()

    def wait(self) -> None:
        while not self.is_open:
            if not self._held_until_then.acquire(timeout=0.1):
                cancellation.check()


class Crew:
    """Threads that use their starter's memory. Call `start` inside the `try` that calls them off.

    The first failure stops the others at their next `cancellation.check`.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._stop = threading.Event()
        self._starting = threading.Lock()  # a thread at work would hold the GIL against the start of the next
        self._ends: dict[threading.Thread, Latch] = {}
        self._failures: list[BaseException] = []

    @property
    def is_empty(self) -> bool:
        return not self._ends

    @property
    def has_this_thread(self) -> bool:
        return threading.current_thread() in self._ends

    def start(self, work: Callable[[], object], count: int = 1) -> None:
        with self._starting:
            for _ in range(count):
                end = Latch()
                thread = threading.Thread(target=self._run, args=(work, end), name=self._name)
                thread.start()
                self._ends[thread] = end

    def _run(self, work: Callable[[], object], end: Latch) -> None:
        try:
            with self._starting:
                if not self.has_this_thread:  # Ctrl-C came during its start, so nobody waits for it
                    return
            cancellation.obey(self._stop)
            with quick_handovers():
                work()
        except cancellation.Cancelled:
            pass  # its cause is raised elsewhere, and its traceback would keep tensors alive
        except BaseException as error:
            self._failures.append(error)
            self._stop.set()
        finally:
            end.open()

    def wait(self) -> None:
        for thread, end in self._ends.items():
            end.wait()  # an interrupted join can take a running thread for a finished one
            thread.join()

    def call_off(self) -> None:
        """Puts off another Ctrl-C until all have ended: the caller is about to free or change what they use."""
        self._stop.set()
        interruptions: list[BaseException] = []
        while True:
            try:
                self.wait()
                break
            except BaseException as interruption:
                interruptions[:] = [interruption]
        if interruptions:
            raise interruptions.pop()

    def raise_failure(self) -> None:
        if self._failures:
            try:
                raise self._failures[0]
            finally:
                self._failures.clear()  # their tracebacks lead back here, and that cycle would keep tensors alive
