"""Which run a checkpoint belongs to.

A run's id goes with every copy and branch of it, so it shows only a common past. A run itself is its folder.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from shardckpt.format import names
from shardckpt.format.manifest import saved_for
from shardckpt.run.folders import Committed
from shardckpt.run.scanning import Scanner
from shardckpt.storage.location import Location, locate
from shardckpt.text import some_of


class KnownRun(NamedTuple):
    """A run whose own folder cannot be read just now."""

    location: Location
    id: str

    def own_among(self, spare: list[Committed]) -> list[Committed]:
        related = (folder for folder in spare if folder.summary.run == self.id and not _is_a_copy(folder))
        return [folder for folder in related if folder.summary.home == str(self.location) or _may_be_anyones(folder)]


def own_in_fallback(run: Location, at_home: list[Committed], spare: list[Committed]) -> list[Committed]:
    """Those of a fallback's checkpoints that were meant for the run whose own folder has `at_home`."""
    originals = [folder for folder in spare if not _is_a_copy(folder)]
    spellings = {str(run), str(run.physical)}
    ids = {folder.summary.run for folder in at_home}
    if not ids:  # its own folder is empty, so only those that name it as their home tell its id
        ids = {folder.summary.run for folder in originals if folder.summary.home in spellings}
    if ids:
        related = (folder for folder in originals if folder.summary.run in ids)
        return [folder for folder in related if _was_meant_for(run, spellings, at_home, folder)]
    return _backups_of(spellings, spare) or _unclaimed(originals)


def _backups_of(spellings: set[str], spare: list[Committed]) -> list[Committed]:
    """They count only until the run has saved again, so they are never pruned as its own."""
    return [each for each in spare if _is_a_copy(each) and each.summary.saved_for in map(saved_for, spellings)]


def _unclaimed(originals: list[Committed]) -> list[Committed]:
    """Those that name no home, where no other checkpoint with their id does."""
    claimed = {folder.summary.run for folder in originals if folder.summary.home}
    return [folder for folder in originals if _may_be_anyones(folder) and folder.summary.run not in claimed]


def _was_meant_for(run: Location, spellings: set[str], at_home: list[Committed], folder: Committed) -> bool:
    home = folder.summary.home
    if home is None or home in spellings:
        return home is not None or _may_be_anyones(folder)
    if "://" in home:
        return False
    if os.path.isdir(home) and not _holds_another_run(locate(home), folder.summary.run):
        # So the run has not moved from there, though this may be another way to it.
        return not run.is_remote and os.path.isdir(run.path) and os.path.samefile(home, run.path)
    from_there = (b"", saved_for(home))
    return any(each.summary.saved_for in from_there and not _is_a_copy(each) for each in at_home)


def _holds_another_run(place: Location, run_id: str) -> bool:
    with suppress(OSError):
        folders = Scanner(closely=False).folders_in(place, place.names())
        ids = {folder.summary.run for folder in folders if isinstance(folder, Committed)}
        return bool(ids) and run_id not in ids
    return False


def _may_be_anyones(folder: Committed) -> bool:
    """Older manifests do not say which folder they were saved for."""
    return not (folder.summary.home or folder.summary.saved_for)


def _is_a_copy(folder: Committed) -> bool:
    return names.COPIED in folder.entries


def mixture(folders: list[Committed]) -> str | None:
    """Says so where they are of several runs."""
    by_run = {folder.summary.run: folder for folder in folders}
    if len(by_run) > 1:
        # Two jobs whose first saves overlapped have each drawn an id, and the run has gone on under one of them.
        gone_on = {folder.summary.saved_for for folder in folders if folder.sequence > 1} - {b""}
        counted = (each for each in folders if each.sequence > 1 or each.summary.saved_for not in gone_on)
        by_run = {folder.summary.run: folder for folder in counted}
    if len(by_run) < 2:
        return None
    return f"it mixes checkpoints of different runs ({some_of(f.location.name for f in by_run.values())})"


def tie(folders: Iterable[Committed]) -> str | None:
    """Says so where there are several, which have one sequence."""
    tied = list({folder.summary.digest: folder.location.name for folder in folders}.values())
    return f"{some_of(tied)} were committed side by side, probably by two jobs" if len(tied) > 1 else None
