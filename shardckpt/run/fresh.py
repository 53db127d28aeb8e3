"""Tells a run that has not begun from a path that only looks like one, so that no job starts from 0 by mistake."""

from contextlib import suppress

from shardckpt.errors import NotFoundError
from shardckpt.format import names
from shardckpt.run.listing import Run
from shardckpt.storage.location import Location
from shardckpt.text import log, some_of


def is_fresh(run: Run, physical: Location | None) -> bool:
    """`physical` is where the system would go for the caller's path, if that has `..` in it."""
    if run.committed or run.without_manifest or run.unreadable or run.is_one_checkpoint or run.other_checkpoints():
        return False
    if not run.names:
        _refuse_dangling_link(run.location)
        if names.parse_folder(run.location.name) and _holds_checkpoints(run.location.parent):
            raise NotFoundError(f"{run.location} is gone: it was pruned, or never saved. Pass the run folder above it.")
    if physical and physical != run.location.physical and _holds_checkpoints(physical):
        raise NotFoundError(
            f"The path leads to {run.location}, which holds no checkpoint. Through its links it leads to {physical}, "
            "which does. Pass the one that you mean."
        )
    if others := sorted({folder.summary.home or "another folder" for folder in run.foreign}):
        log.warning("%s starts afresh. Its fallback has only checkpoints of %s.", run.location, some_of(others, 3))
    return True


def _refuse_dangling_link(location: Location) -> None:
    while not location.is_remote and not location.stat() and location.parent != location:
        if location.is_link:
            raise NotFoundError(f"{location} is a link that leads nowhere. Mount its disk, or make the folder.")
        location = location.parent


def _holds_checkpoints(location: Location) -> bool:
    with suppress(NotFoundError, PermissionError):
        return bool(Run(location).committed)
    return False
