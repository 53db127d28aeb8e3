"""Keeps a checkpoint from being pruned for as long as this process reads it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shardckpt.format import names
from shardckpt.run import owners
from shardckpt.run.folders import Committed
from shardckpt.run.pins import add_note
from shardckpt.storage.location import Location

_RENEWAL_SECONDS = owners.QUIET_SECONDS / 3  # another machine can tell only by a file's age that its reader lives


@contextmanager
def holding(folder: Committed) -> Iterator[None]:
    """Raises DamagedError if it is being deleted."""
    held = [owners.new_owner()]
    is_over = threading.Event()
    pid = os.getpid()  # a forked child must leave its parent's hold alone

    def renew() -> None:
        while not is_over.wait(_RENEWAL_SECONDS):
            held.append(owners.new_owner())
            with suppress(OSError):
                _file(folder, held[-1]).touch()
                while len(held) > 1:
                    _let_go(folder, held.pop(0))

    renewing = threading.Thread(target=renew, name="shardckpt-reader", daemon=True)
    try:
        add_note(folder, _file(folder, held[0]).name)
        renewing.start()
        yield
    finally:
        is_over.set()
        if renewing.is_alive():
            renewing.join()
        for owner in held if os.getpid() == pid else ():
            _let_go(folder, owner)


def _file(folder: Committed, owner: str) -> Location:
    return folder.location / f"{names.READER_PREFIX}{owner}"


def _let_go(folder: Committed, owner: str) -> None:
    owners.at_work.discard(owner)
    with suppress(OSError):
        _file(folder, owner).remove()
