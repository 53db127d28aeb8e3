"""A lock in the job's store, for calls that any number of ranks may make. It waits for no rank to call."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from shardckpt.storage.cancellation import pause

BEAT_SECONDS = 2.0
SILENT_SECONDS = 120.0  # after which the rank whose turn it is counts as dead
_POLL_SECONDS = 0.5  # each poll is two messages
_PARTING_SECONDS = 2.0


class Turns:
    """The store's errors are RuntimeErrors. The rank that hosts it may have ended, so none of them fails a turn."""

    def __init__(self, store: Any, name: str) -> None:
        self._store, self._name = store, f"shardckpt/turns/{name}"
        self._token = self._held = os.urandom(8).hex()
        self._is_over = threading.Event()

    def recall(self, key: str) -> bytes | None:
        with suppress(RuntimeError):
            if self._store.check([f"{self._name}/{key}"]):
                return bytes(self._store.get(f"{self._name}/{key}"))
        return None

    def record(self, key: str, value: bytes) -> None:
        with suppress(RuntimeError):
            self._store.set(f"{self._name}/{key}", value)

    @contextmanager
    def present(self) -> Iterator[None]:
        """Leaving gives the others a moment to read what was recorded: this rank may host the store, and exit next."""
        self._add_present(1)
        try:
            yield
        finally:
            left, deadline = self._add_present(-1), time.monotonic() + _PARTING_SECONDS
            while left > 0 and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 2)
                left = self._add_present(0)

    def _add_present(self, number: int) -> int:
        with suppress(RuntimeError):
            return int(self._store.add(f"{self._name}/present", number))
        return 0

    def wait(self, until_recorded: str | None) -> bytes | None:
        """Returns what is recorded under that key, or None once it is this rank's turn."""
        holder = ""
        began = since = time.monotonic()
        while not (until_recorded and (value := self.recall(until_recorded))):
            is_dead = time.monotonic() - since > SILENT_SECONDS
            seen = self._swap(holder if is_dead else "", self._token)
            if seen == self._token:
                return None
            if seen != holder:
                holder, since = seen, time.monotonic()
            pause(min(_POLL_SECONDS, 0.01 + (time.monotonic() - began) / 2))
        return value

    @contextmanager
    def holding(self) -> Iterator[None]:
        """For a turn that `wait` has given. The lock's value keeps changing, which shows that its holder lives."""
        beating = threading.Thread(target=self._beat, name="shardckpt-turn", daemon=True)
        beating.start()
        try:
            yield
        finally:
            self._is_over.set()
            beating.join()
            self._swap(self._held, "")
            self._held = self._token
            self._is_over.clear()

    def _beat(self) -> None:
        for beat in count():
            if self._is_over.wait(BEAT_SECONDS):
                return
            self._swap(self._held, now := f"{self._token}/{beat}")
            self._held = now

    def _swap(self, expected: str, wanted: str) -> str:
        """Returns what the lock has afterwards."""
        with suppress(RuntimeError):
            return str(self._store.compare_set(f"{self._name}/lock", expected, wanted).decode())
        return wanted
