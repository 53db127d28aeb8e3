"""Makes many small storage calls side by side, where each would wait for a network."""

import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from shardckpt.host.workers import run_parallel
from shardckpt.storage.location import Location

T = TypeVar("T")
R = TypeVar("R")
CALLS_AT_ONCE = 32
_SLOW_SECONDS = 0.0003  # a local disk answers in a tenth of that, and threads would only slow it down
_FEWEST_ON_A_MOUNT = 8


def _seconds_waited() -> float:
    return time.monotonic() - time.thread_time()


def fan_out(place: Location, call: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The results in the order of the items. The calls go to files in or below `place`."""
    items = list(items)
    began = _seconds_waited()
    results: dict[int, R] = {}

    def work(at: int) -> None:
        results[at] = call(items[at])

    for at in range(len(items)):
        is_slow = at and len(items) - at >= _FEWEST_ON_A_MOUNT and _seconds_waited() - began > at * _SLOW_SECONDS
        if place.is_remote or is_slow:
            run_parallel(range(at, len(items)), work, CALLS_AT_ONCE)
            break
        work(at)
    return [results[at] for at in range(len(items))]
