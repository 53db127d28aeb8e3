"""A look at a checkpoint that costs one storage call, however many files it has."""

from typing import Any

from shardckpt.errors import DamagedError, UnsupportedError
from shardckpt.format import names
from shardckpt.format.manifest import summarize
from shardckpt.run.folders import Committed, Folder, entries_of, examine, read_manifest
from shardckpt.storage.interface import Entry
from shardckpt.storage.location import Location

_FROM_THE_LISTING = ("entries", "problem", "last_change", "is_marked", "pins", "metrics", "parts")
_UNKNOWN = Entry(False, 0, 0.0, None)


class Glanced(Committed):
    """Known by its manifest alone. The folder is listed once its notes are asked for, and on a mount without sizes."""

    def __init__(self, location: Location, data: bytes) -> None:
        self.location, self.place, self.is_debris = location, location.parent, False
        self.may_change_soon = False
        self.summary = summary = summarize(data, location / names.MANIFEST)[0]
        self.step, self.sequence, self.needs_upgrade = summary.step, summary.sequence, summary.needs_upgrade

    def __getattr__(self, name: str) -> Any:
        if name not in _FROM_THE_LISTING:
            raise AttributeError(name)
        try:
            self.take_notes_from(_with_names(self.location, self.manifest_bytes()))
        except (DamagedError, OSError) as error:  # so it neither counts nor goes, and is looked at again next time
            self.take_notes_from(Folder(self.location, {}, str(error)))
        return vars(self)[name]

    def take_notes_from(self, listed: Folder) -> None:
        vars(self).update({name: getattr(listed, name) for name in _FROM_THE_LISTING})
        self.may_change_soon = bool(listed.problem or listed.is_marked)


def _with_names(location: Location, manifest: bytes) -> Committed:
    if not location.is_mounted:
        return Committed(location, location.list(), manifest)
    listed = location.names()
    # The files' times tell whether owners are still at work, and a part's note has to be read.
    if any(names.parse_owner(name) or names.parse_part(name) for name in listed):
        return Committed(location, entries_of(location), manifest)
    return Committed(location, dict.fromkeys(listed, _UNKNOWN), manifest, has_sizes=False)


def glance(location: Location, with_notes: bool = False) -> Folder:
    """Anything but a valid manifest gets a full look."""
    try:
        folder = Glanced(location, manifest := read_manifest(location))
    except (DamagedError, UnsupportedError, FileNotFoundError, IsADirectoryError):
        return examine(location)
    if with_notes:
        folder.take_notes_from(_with_names(location, manifest))
    return folder
