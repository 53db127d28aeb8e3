"""Writes exported files so that they appear whole or not at all."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from shardckpt.errors import UsageError
from shardckpt.host.workers import Progress, ProgressCallback
from shardckpt.storage.location import Location

_COPY_BYTES = 16 << 20
_MODEL_WEIGHTS = re.compile(r"(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
Append = Callable[[bytes | memoryview], None]


class Output(NamedTuple):
    tensor_bytes: int
    write: Callable[[Append, Progress], None]


Files = dict[str, Output]  # by relative path; a loader needs the last one to see any of the others


def json_file(value: Any) -> Output:
    return Output(0, lambda append, _: append(json.dumps(value, indent=2).encode() + b"\n"))


def copied_file(file: Location) -> Output:
    return Output(0, lambda append, _: _copy(file, append))


def _copy(file: Location, append: Append) -> None:
    position = 0
    while data := file.read(_COPY_BYTES, position):
        append(data)
        position += len(data)


def publish(folder: Location, files: Files, force: bool, progress: ProgressCallback | None) -> int:
    """Returns the bytes written."""
    stale = [name for name in folder.list() if _MODEL_WEIGHTS.fullmatch(name)] if "config.json" in files else []
    for name in (*files, *stale):
        if (entry := (folder / name).stat()) and (entry.is_folder or not force):
            raise UsageError(
                f"{folder / name} exists. " + ("It is a folder." if entry.is_folder else "Pass --force to replace it.")
            )
    tracker = Progress(progress, sum(output.tensor_bytes for output in files.values()))
    if folder.is_remote:  # an object appears only when its upload is complete
        for name, output in files.items():
            _write(folder / name, output, tracker)
    else:
        _stage_and_move(folder, files, tracker)
    for name in stale:
        if name not in files:
            (folder / name).remove()
    return sum(entry.size for name in files if (entry := (folder / name).stat()))


def _write(file: Location, output: Output, tracker: Progress) -> None:
    with file.storage.stream(file.path) as append:
        output.write(append, tracker)


def _stage_and_move(folder: Location, files: Files, tracker: Progress) -> None:
    is_new = len(files) > 1 and not folder.stat()
    staging = (folder.parent if is_new else folder) / f".shardckpt-{os.urandom(6).hex()}.tmp"
    inner = sorted({name.rpartition("/")[0] for name in files} - {""})
    keep_staging = False
    try:
        for place in (staging, *(staging / name for name in inner)):
            place.make_folders()
        for name, output in files.items():
            _write(staging / name, output, tracker)
        for place in (*(staging / name for name in inner), staging):
            place.sync()
        if is_new and _renamed(staging, folder):
            return folder.parent.sync()
        places = (folder, *(folder / name for name in inner))
        for place in places:
            place.make_folders()
        if len(files) > 1:
            (folder / list(files)[-1]).remove()
        for name in files:
            if not _renamed(staging / name, folder / name):
                keep_staging = bool((folder / name).stat())  # should the copy fail, it is all that is left
                _copy_over(staging / name, folder / name)
        keep_staging = False
        for place in places:
            place.sync()
    finally:
        with suppress(OSError):
            if not keep_staging:
                for name in files:
                    (staging / name).remove()
            for place in (*(staging / name for name in inner), staging):
                place.remove_folder_if_empty()


def _renamed(source: Location, destination: Location) -> bool:
    try:
        source.storage.rename(source.path, destination.path)
    except OSError:
        return False
    return True


def _copy_over(source: Location, destination: Location) -> None:
    """The best that a mount without rename allows. The old file goes only once the new one is whole beside it."""
    destination.remove()
    if destination.link_from(source):
        return
    try:
        with destination.storage.stream(destination.path) as append:
            _copy(source, append)
    except BaseException:
        destination.remove()
        raise
