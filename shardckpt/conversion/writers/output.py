"""Writes exported files so that they appear whole or not at all."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from shardckpt.errors import UsageError
from shardckpt.host.workers import Progress, ProgressCallback
from shardckpt.run.claims import remove_tree
from shardckpt.run.trainer.stock import EXPORT_STAGING
from shardckpt.storage.access import Audience, audience_of
from shardckpt.storage.location import Location

_COPY_BYTES = 16 << 20
_MODEL_WEIGHTS = re.compile(r"(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
Append = Callable[[bytes | memoryview], None]


class Output(NamedTuple):
    tensor_bytes: int
    write: Callable[[Append, Progress], None]


Files = dict[str, Output]  # by relative path; a loader needs the last one to see any of the others


def json_file(value: Any) -> Output:
    return text_file(json.dumps(value, indent=2) + "\n")


def text_file(text: str) -> Output:
    return Output(0, lambda append, _: append(text.encode()))


def copied_file(file: Location) -> Output:
    return Output(0, lambda append, _: _copy(file, append))


def _copy(file: Location, append: Append) -> None:
    position = 0
    while data := file.read(_COPY_BYTES, position):
        append(data)
        position += len(data)


def publish(folder: Location, files: Files, force: bool, progress: ProgressCallback | None, audience: Audience) -> int:
    """Returns the bytes written."""
    stale = [name for name in folder.list() if _MODEL_WEIGHTS.fullmatch(name)] if "config.json" in files else []
    for name in (*files, *stale):
        if (entry := (folder / name).stat()) and (entry.is_folder or not force):
            raise UsageError(
                f"{folder / name} exists. " + ("It is a folder." if entry.is_folder else "Pass --force to replace it.")
            )
    place(folder, files, progress, audience & audience_of(folder / name for name in (*files, *stale)))
    for name in stale:
        if name not in files:
            (folder / name).remove()
    return sum(entry.size for name in files if (entry := (folder / name).stat()))


def place(folder: Location, files: Files, progress: ProgressCallback | None, audience: Audience) -> None:
    """It replaces any files of those names."""
    writing = _Writing(files, Progress(progress, sum(output.tensor_bytes for output in files.values())), audience)
    if folder.is_remote:  # an object appears only when its upload is complete
        writing.write_into(folder)
    else:
        writing.stage_and_move(folder)


class _Writing(NamedTuple):
    files: Files
    tracker: Progress
    audience: Audience

    def _folders(self, top: Location) -> list[Location]:
        """Each comes before the one that holds it."""
        inner = {name[:end] for name in self.files for end, character in enumerate(name) if character == "/"}
        return [*(top / name for name in sorted(inner, reverse=True)), top]

    def _make_folders(self, top: Location) -> None:
        for folder in self._folders(top):
            folder.make_folders()

    def _write(self, file: Location, output: Output) -> None:
        with file.storage.stream(file.path) as append:
            self.audience.restrict(file)
            output.write(append, self.tracker)

    def write_into(self, folder: Location) -> None:
        has_folders = not folder.is_in_a_bucket
        if has_folders:
            self._make_folders(folder)
        for name, output in self.files.items():
            self._write(folder / name, output)
        for each in self._folders(folder) if has_folders else ():
            each.sync()

    def stage_and_move(self, folder: Location) -> None:
        is_new = len(self.files) > 1 and not folder.stat()
        staging = (folder.parent if is_new else folder) / f"{EXPORT_STAGING}{os.urandom(6).hex()}.tmp"
        is_all_that_is_left = False
        try:
            staging.make_folders()
            self.audience.restrict(staging)
            if not _may_delete_in(staging):  # so a staged copy would stay for ever
                return self.write_into(folder)
            self.write_into(staging)
            if is_new and _renamed(staging, folder):
                return folder.parent.sync()

            self._make_folders(folder)
            if len(self.files) > 1:
                (folder / list(self.files)[-1]).remove()
            for name in self.files:
                if not _renamed(staging / name, folder / name):
                    is_all_that_is_left = bool((folder / name).stat())  # should the copy fail
                    self._copy_over(staging / name, folder / name)
            is_all_that_is_left = False
            for each in self._folders(folder):
                each.sync()
        finally:
            with suppress(OSError):
                if not is_all_that_is_left:
                    remove_tree(staging)

    def _copy_over(self, source: Location, destination: Location) -> None:
        """The best that a mount without rename allows. The old file goes only once the new one is whole beside it."""
        destination.remove()
        if destination.link_from(source):
            return
        try:
            self._write(destination, copied_file(source))
        except BaseException:
            destination.remove()
            raise


def _may_delete_in(folder: Location) -> bool:
    (folder / "probe").touch()
    try:
        (folder / "probe").remove()
    except PermissionError:
        return False
    return True


def _renamed(source: Location, destination: Location) -> bool:
    try:
        source.storage.rename(source.path, destination.path)
    except OSError:
        return False
    return True
