"""The small files of a foreign folder: configs, and indexes that name other files."""

from typing import Any

from shardckpt.conversion.source import json_object
from shardckpt.errors import DamagedError
from shardckpt.format import limits
from shardckpt.storage.location import Location


def read_small(file: Location) -> bytes:
    entry = file.stat()
    if entry is None or entry.is_folder:
        raise DamagedError(f"{file} is missing.")
    limits.enforce(f"The size of {file} in bytes", entry.size, limits.METADATA_STORED_BYTES)
    return file.read(entry.size)


def read_json(file: Location) -> dict[str, Any]:
    return json_object(read_small(file), file)


def named_file(folder: Location, name: object, named_by: Location) -> Location:
    """A file that another file names. It must lie right in the folder."""
    if not isinstance(name, str) or name in ("", ".", "..") or not name.isprintable() or any(c in name for c in "/\\:"):
        raise DamagedError(f"{named_by} names {name!r:.100}, which is not a plain file name.")
    return folder / name
