"""Makes one result of a call that every rank of a job makes. One rank alone may make it too, so it is no collective.

The first rank to come does the work and records the result. The others take that, if they can see what it wrote.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TypeVar

import msgpack

from shardckpt.api.session import Session
from shardckpt.errors import ShardckptError
from shardckpt.format.digests import digest
from shardckpt.format.envelope import pack
from shardckpt.ranks.turns import Turns
from shardckpt.run.folders import path_below
from shardckpt.run.selectors import Selector, one_checkpoint
from shardckpt.run.trainer.output import run_at
from shardckpt.storage.location import Location

R = TypeVar("R")


def once_for_the_job(
    session: Session,
    work: Callable[[], R],
    kind: type[R],
    origins: Iterable[Location],
    step: Selector,
    destination: Location,
    options: object = None,
) -> R:
    """`kind` is the dataclass of the result, whose `path` is at or below `destination`."""
    if (store := _store_of_the_job(session)) is None:
        return work()
    sources = [(origin.path, _version_of(origin, step)) for origin in origins]
    call = digest(repr((kind.__name__, sources, step, options)).encode(errors="replace")).hex()
    turns = Turns(store, digest(destination.path.encode(errors="replace")).hex())
    # A rank that repeats a call means to have it done again.
    session.calls[destination, call] += 1
    key = f"{call}/{session.calls[destination, call]}"

    def shown(recorded: bytes | None) -> R | None:
        return _result(kind, recorded, destination) if recorded else None

    with turns.present():
        if recorded := turns.wait(until_recorded=key):
            if result := shown(recorded):
                return result
            turns.wait(until_recorded=None)  # it is on another machine's own disk, or has been deleted since
        with turns.holding():
            if result := shown(turns.recall(key)):
                return result
            result = work()
            turns.record(key, _recorded(result, destination))
            return result


def _store_of_the_job(session: Session) -> Any:
    if "torch.distributed" not in sys.modules:
        return None
    from shardckpt.api.teams import shared_store  # which imports torch, and a copy does without that

    return shared_store(session)


def _version_of(origin: Location, step: Selector) -> object:
    """Changes where the same call would give another result."""
    with suppress(ShardckptError):
        return one_checkpoint(run_at(origin), step).summary.digest
    entry = origin.stat()
    return sorted(origin.list().items()) if entry and entry.is_folder else entry


def _recorded(result: Any, destination: Location) -> bytes:
    written = Location(destination.storage, str(result.path))
    return pack({**asdict(result), "path": path_below(destination, written)})


def _result(kind: type[R], recorded: bytes, destination: Location) -> R | None:
    fields = msgpack.unpackb(recorded, use_list=False)
    written = destination / fields["path"] if fields["path"] else destination
    return kind(**{**fields, "path": written.public}) if written.stat_afresh() else None
