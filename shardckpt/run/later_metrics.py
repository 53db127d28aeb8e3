"""Scores that are recorded after the commit, each call's in a file of its own, since a manifest never changes."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

from shardckpt.errors import DamagedError, UnsupportedError
from shardckpt.format import names
from shardckpt.format.manifest import Metrics, parse_later_metrics
from shardckpt.storage.location import Location

_MOST_BYTES = 1 << 19  # more than the limits on metrics allow


def new_name() -> str:
    """They sort by time."""
    return f"{names.METRICS_PREFIX}{time.time_ns():016x}{os.urandom(4).hex()}"


def read_all(folder: Location, entries: Iterable[str]) -> tuple[Metrics, str | None]:
    """Those that it could read, and why it could not read all. An empty file is one that is being written."""
    metrics: dict[str, int | float] = {}
    problem = None
    for name in sorted(filter(names.is_metrics, entries)):
        try:
            with suppress(FileNotFoundError):
                if data := (folder / name).read(_MOST_BYTES):
                    metrics.update(parse_later_metrics(data, folder / name))
        except (DamagedError, UnsupportedError) as error:
            problem = f"{error} Delete that file, and add its metrics again."
    return metrics, problem
