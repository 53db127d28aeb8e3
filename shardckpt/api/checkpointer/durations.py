"""Reads `every=` and `deadline=`."""

import os
import re
import time
from datetime import datetime, timedelta

from shardckpt.errors import UsageError

_SECONDS_IN = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_PART = re.compile(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([a-z]{1,7})\s*")
_EARLIEST_DATE = 1e9  # as Unix time. A smaller number was meant as a duration, and names no unit.


def seconds_in(duration: str | timedelta, name: str) -> float:
    seconds = 0.0
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif not _PART.sub("", duration) and all(unit in _SECONDS_IN for _, unit in _PART.findall(duration)):
        seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in _PART.findall(duration))
    if seconds <= 0:
        raise UsageError(f'{name}={duration!r:.80} is no duration. Write it as "30s", "10min" or "1h30min".')
    return seconds


def seconds_until(deadline: float | str | timedelta | datetime | None) -> float | None:
    """By default, until the end of the Slurm job."""
    if deadline is None:
        end = os.environ.get("SLURM_JOB_END_TIME", "")
        return int(end) - time.time() if end.isdecimal() and int(end) > _EARLIEST_DATE else None
    if isinstance(deadline, str | timedelta):
        return seconds_in(deadline, "deadline")
    moment = deadline.timestamp() if isinstance(deadline, datetime) else deadline
    if not moment > _EARLIEST_DATE:
        raise UsageError(
            f'deadline={deadline!r} is no Unix time. Pass a datetime, or a duration from now such as "4h".'
        )
    return moment - time.time()
