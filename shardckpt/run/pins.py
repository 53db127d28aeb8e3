"""Pins: empty files that exempt a checkpoint from pruning."""

from shardckpt.errors import UsageError
from shardckpt.format import names
from shardckpt.run.folders import Folder
from shardckpt.run.listing import Run

DEFAULT_PIN = "kept"


def pin_file(label: str) -> str:
    if not isinstance(label, str) or not names.is_pin(names.PIN_PREFIX + label):
        raise UsageError(f"A pin's label is 1 to 64 letters, digits, '-' or '_', not {label!r}.")
    return names.PIN_PREFIX + label


def move_pin(run: Run, label: str, to: Folder) -> None:
    """Every label but the default one marks a single checkpoint."""
    if label == DEFAULT_PIN:
        return
    for folder in run.committed:
        if label in folder.pins and folder.location != to.location:
            (folder.location / pin_file(label)).remove()
