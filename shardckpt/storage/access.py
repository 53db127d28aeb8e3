"""Who may read a file beside its owner, so that a copy of it never has more readers."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

from shardckpt.storage.location import Location


class Audience(NamedTuple):
    is_everybody: bool = True
    group: int | None = None  # otherwise the id of the group that may, if one may

    def __and__(self, other: "Audience") -> "Audience":
        if self.is_everybody or other.is_everybody:
            return other if self.is_everybody else self
        return self if self == other else OWNER

    def restrict(self, location: Location) -> None:
        """Takes all others' rights to that file or folder away. One with a second name belongs to another too."""
        if self.is_everybody or not _has_modes(location):
            return
        with suppress(OSError):  # many network mounts have no modes
            status = os.stat(location.path)
            if stat.S_ISDIR(status.st_mode) or status.st_nlink == 1:
                denied = stat.S_IRWXO | (0 if status.st_gid == self.group else stat.S_IRWXG)
                os.chmod(location.path, stat.S_IMODE(status.st_mode) & ~denied)


EVERYBODY, OWNER = Audience(), Audience(False)


def audience_of(locations: Iterable[Location]) -> Audience:
    """Those who may read all of these files, and enter all of these folders. A bucket has rules of its own."""
    return reduce(Audience.__and__, map(_audience, filter(_has_modes, locations)), EVERYBODY)


def with_contents(location: Location, depth: int = 2) -> Iterator[Location]:
    """Without hidden ones, such as a tool's cache."""
    yield location
    if depth and _has_modes(location) and os.path.isdir(location.path):
        with suppress(OSError):
            for name in location.names():
                yield from () if name.startswith(".") else with_contents(location / name, depth - 1)


def _has_modes(location: Location) -> bool:
    return location.is_mounted and os.name == "posix"


def _audience(location: Location) -> Audience:
    try:
        status = os.stat(location.path)
    except OSError:
        return EVERYBODY
    for_group, for_others = (
        (stat.S_IXGRP, stat.S_IXOTH) if stat.S_ISDIR(status.st_mode) else (stat.S_IRGRP, stat.S_IROTH)
    )
    if not status.st_mode & for_group:
        return OWNER
    return EVERYBODY if status.st_mode & for_others else Audience(False, status.st_gid)
