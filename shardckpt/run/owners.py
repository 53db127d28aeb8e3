"""Whether the processes that have left owner files in a folder are still at work."""

import os
import socket
import time
from collections.abc import Iterable
from functools import cache

from shardckpt.format import names
from shardckpt.format.digests import digest
from shardckpt.storage.linux import pid_namespace

# An owner on another machine cannot be asked. Judging it dead too early makes its save fail, never go wrong.
QUIET_SECONDS = 15 * 60
_QUIET_SECONDS_IF_RUNNING = 24 * 60 * 60  # the pid may have gone to another process
at_work: set[str] = set()  # this process's owners


@cache
def _machine() -> str:
    return digest(f"{socket.gethostname()} {pid_namespace()}".encode()).hex()[:16]


def new_owner() -> str:
    owner = names.Owner(_machine(), os.getpid(), os.urandom(8).hex()).name
    at_work.add(owner)
    return owner


def are_gone(entries: Iterable[str], last_change: float, quiet_limit: float = QUIET_SECONDS) -> bool:
    quiet_for = time.time() - last_change
    return all(_is_gone(owner, quiet_for, quiet_limit) for owner in filter(None, map(names.parse_owner, entries)))


def _is_gone(owner: names.Owner, quiet_for: float, quiet_limit: float) -> bool:
    if owner.machine != _machine() or os.name != "posix":
        return owner.name not in at_work and quiet_for > quiet_limit
    if owner.pid == os.getpid():
        return owner.name not in at_work
    try:
        os.kill(owner.pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return quiet_for > _QUIET_SECONDS_IF_RUNNING
