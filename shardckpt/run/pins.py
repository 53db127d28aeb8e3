"""Pins, which are empty files that exempt a checkpoint from pruning, and how any such note is added safely."""

import errno
import time

from shardckpt.errors import DamagedError, UsageError
from shardckpt.format import names
from shardckpt.run import claims
from shardckpt.run.folders import Committed
from shardckpt.storage.cancellation import pause
from shardckpt.storage.location import Location

DEFAULT_PIN = "kept"
_WAIT_SECONDS = 60


def pin_file(label: str) -> str:
    if not names.is_pin(names.PIN_PREFIX + label):
        raise UsageError(f"A pin's label is 1 to 64 letters, digits, '-' or '_', not {label!r}.")
    return names.PIN_PREFIX + label


def add_pin(folder: Committed, label: str) -> None:
    add_note(folder, pin_file(label))


def add_note(folder: Committed, name: str, data: bytes = b"") -> None:
    """Raises DamagedError if the checkpoint is being deleted.

    A deleter claims the folder and then looks for notes, and this adds one and then looks for a claim. So one of the
    two sees the other.
    """
    file = folder.location / name
    deadline = time.monotonic() + _WAIT_SECONDS
    if data:
        file.write(data)
    else:
        file.touch()
    folder.location.sync()
    while folder.is_same_as(now := folder.afresh()):
        # An owner that has just finished deleting is gone too, so only a look after that tells.
        if claims.is_abandoned(now) and folder.is_same_as(after := folder.afresh()) and name in after.entries:
            return
        if time.monotonic() > deadline:
            raise OSError(errno.EBUSY, "Another process is writing or deleting this checkpoint", folder.location.path)
        pause(0.05)
    file.remove()
    folder.location.remove_folder_if_empty()
    raise DamagedError(f"{folder.location} was deleted meanwhile.")


def move_pin(earlier: list[Committed], label: str, to: Location) -> list[Committed]:
    """Every label but the default one marks a single checkpoint. Returns those that lose it.

    `earlier` were seen before `to` showed its pin. Otherwise two jobs could each remove the other's.
    """
    if label == DEFAULT_PIN:
        return []
    # A link's pins are those of the run that it leads into.
    others = [f for f in earlier if label in f.pins and f.location != to and not f.location.is_link]
    for folder in others:
        (folder.location / pin_file(label)).remove()
    return others
