"""Room on the disk: checking for it, making it, and warning before it runs out."""

import errno
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from shardckpt.run.listing import Run
from shardckpt.run.pruning import Pruning
from shardckpt.run.retention import Retention
from shardckpt.storage.interface import Space
from shardckpt.storage.location import Location
from shardckpt.text import byte_size, log

_QUIET_SECONDS_WHEN_SHORT = 60
Need = Counter[int]  # bytes by machine. A shared folder is machine 0.


class LooksFull(OSError):
    """No write has failed: the filesystem only says that there is too little room."""

    def __init__(self) -> None:
        super().__init__(errno.ENOSPC, "Checked before writing")


def is_short(place: Location, needed: int) -> bool:
    space = place.space()
    return space is not None and space.free < needed


class Room(NamedTuple):
    """What a save needs on one filesystem. `known` is its free space, where that is not the folder's to tell."""

    place: Location
    needed: int
    known: Space | None = None

    @property
    def is_short(self) -> bool:
        return self.known.free < self.needed if self.known else is_short(self.place, self.needed)

    @property
    def facts(self) -> str:
        space = self.known or self.place.space()
        free = f"{space.filesystem} has {byte_size(space.free)} free" if space else "the free space is unknown"
        return f"It needs {byte_size(self.needed)} more, and {free}."


def make_room(pruning: Pruning, place: Location, last_resort: bool) -> bool:
    """Deletes early what the save would have deleted after its commit. Returns whether a checkpoint went.

    The highest step, which a save spares, goes only as the last resort.
    """
    pruning.delete_debris([f for f in pruning.debris() if f.place == place], _QUIET_SECONDS_WHEN_SHORT)
    surplus = pruning.surplus(coming=1, prove=True)
    if last_resort and pruning.spared:
        surplus.append(pruning.spared)
    gone = pruning.delete_surplus([folder for folder in surplus if folder.place == place])
    for folder in gone:
        log.warning("Deleted %s early, to make room.", folder.location)
    return bool(gone)


def warn_if_next_will_not_fit(run: Run, room_for: Callable[[int], Room], needed: int, retention: Retention) -> None:
    if not (room := room_for(needed)).is_short:
        return
    going = retention.judge(run, coming=1).surplus if retention.prunes and not run.ambiguity() else []
    freed = {name: size for folder in going for name, size in folder.files().items()}
    for folder in run.committed:
        if freed and folder not in going and not folder.needs_upgrade:
            for name in folder.files():
                freed.pop(name, None)
    if room_for(needed - sum(freed.values())).is_short:
        log.warning("The next save will not fit in %s. %s Free some space now.", room.place, room.facts)
