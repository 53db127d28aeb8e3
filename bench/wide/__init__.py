"""Every public call, command and integration beside what a user would write in its place. The worst comes first."""

import ctypes
import gc
import logging
import re
import sys
from collections.abc import Iterator

from bench.measure import Settings, Timings, clear, interleaved, table, target
from bench.wide import calls, commands, conversions, growth, integrations, values
from bench.wide.rows import Input, Row

USUAL_GB, TINY_GB = 0.5, 0.0002
_QUICK_SECONDS, _MORE_REPEATS = 0.02, 5


def _rows(settings: Settings) -> Iterator[tuple[str, Row]]:
    for label, gigabytes in (("small", TINY_GB), ("large", settings.size or USUAL_GB)):
        for area in (calls, values, conversions, integrations, commands):
            given = Input(settings.folder / "rows", gigabytes, is_large=label == "large")
            yield from ((label, row) for row in area.rows(given))
            clear(given.folder)
    yield from (("x 10", row) for row in growth.rows(settings.folder / "growth"))


def _give_back_memory() -> None:
    """A program reads a checkpoint once. Neither side is to find the last round's memory ready for use."""
    ctypes.CDLL(None).malloc_trim(0)


def _timed(row: Row, repeats: int) -> tuple[float, float]:
    """The first round warms up. A quick row is repeated more often."""
    timings, sides = Timings(), {"ours": row.ours, "peer": row.peer}

    def rounds(count: int) -> None:
        for name in interleaved(sides, count):
            row.before()
            _give_back_memory()
            timings.time(name, sides[name])

    rounds(1)
    is_quick = max(timings["ours"], timings["peer"]) < _QUICK_SECONDS
    timings.samples.clear()
    gc.collect()
    rounds(repeats * (_MORE_REPEATS if is_quick else 1))
    return timings["ours"], timings["peer"]


def main(settings: Settings) -> None:
    logging.disable(logging.WARNING)
    chosen = ((label, row) for label, row in _rows(settings) if re.search(settings.only, f"{row.name} {label}"))
    found = []
    for label, row in chosen:
        ours, peer = _timed(row, settings.repeats)
        found.append((row.name, label, row.against, row.target, ours, peer))
        print(f"{row.name}, {label}: {1000 * ours:.1f} ms, {ours / peer:.2f}", file=sys.stderr)  # to show progress
    found.sort(key=lambda each: each[-1] / each[-2] * (10 if each[1] == "x 10" else 1))
    lines = [
        (name, label, against, 1000 * ours, 1000 * peer, ours / peer) for name, label, against, _, ours, peer in found
    ]
    table(("", "Input", "Against", "Ours, ms", "That, ms", "Ratio"), lines)
    for name, label, _, limit, ours, peer in found:
        if limit:
            target(f"{name}, {label}", ours / peer, at_most=limit)
