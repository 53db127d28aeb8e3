"""Keeps the digests of a `checkpoint-N`'s small files right, while a subclass and callbacks go on writing there."""

import threading
from contextlib import suppress
from pathlib import Path

from shardckpt.errors import StorageError
from shardckpt.format.beside import Amendment, Beside
from shardckpt.format.digests import digest
from shardckpt.integrations.transformers.files import copy_missing
from shardckpt.run import beside
from shardckpt.run.trainer.stock import STATE_FILE
from shardckpt.storage.location import Location, locate


class SmallFileDigests:
    """For one save, on the first rank. `folder` is where the Trainer writes, which a fallback gets a copy of.

    The files that count are those which are there before `on_save`. What a callback adds may be a log that grows.
    """

    def __init__(self, folder: Path, state: str) -> None:
        self._folder, self._state = folder, state.encode()
        self._digests = beside.Digests()
        self._paths: set[str] | None = None
        self._checkpoint: Location | None = None
        self._recorded: Beside = {}
        self._exported: set[str] = set()
        self._lock = threading.Lock()

    def close_the_list(self) -> None:
        self._paths = set(beside.files_below(locate(self._folder)))

    def before_commit(self, checkpoint: Location, is_settled: bool) -> Beside:
        """Unless `is_settled`, the folder's files are another checkpoint's, and are replaced after the commit."""
        self._checkpoint = checkpoint
        self._recorded = {STATE_FILE: (len(self._state), digest(self._state))}
        if is_settled:
            with suppress(OSError, StorageError):  # the checkpoint matters more, and `amend` tries again
                self._recorded = {**self._table(checkpoint.parent), **self._recorded}
        return self._recorded

    def note_export(self, root: Location, files: Beside) -> None:
        with self._lock:
            self._exported = set(files)
            for name, size_and_digest in files.items():
                self._digests.note(root / name, size_and_digest)

    def amend(self) -> None:
        """After the commit."""
        assert self._checkpoint
        with self._lock:
            table = {STATE_FILE: self._recorded[STATE_FILE], **self._table(self._checkpoint.parent)}
            if table != self._recorded and self._checkpoint.stat():
                beside.amend(self._checkpoint, Amendment(table, self._exported & table.keys()))
                self._recorded = table

    def _table(self, root: Location) -> Beside:
        copy_missing(Path(locate(self._folder).path), Path(root.path))
        paths = self._paths
        if paths is None or root != locate(self._folder):
            paths = set(beside.files_below(root))
        return self._digests.of(root, {*paths, *self._exported, STATE_FILE})
