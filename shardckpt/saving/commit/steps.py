"""The steps that turn a claimed folder, whose shards and indexes are written, into a checkpoint."""

import errno
import time
from contextlib import suppress

from shardckpt.format import names
from shardckpt.host.buffers import SlotPool
from shardckpt.host.fan_out import fan_out
from shardckpt.ranks.team import Team
from shardckpt.run.claims import Claim
from shardckpt.run.folders import Committed, examine
from shardckpt.run.pins import pin_file
from shardckpt.saving.options import WriteOptions
from shardckpt.shards.reading.reader import size_problem
from shardckpt.shards.writing.folder_store import write_checked
from shardckpt.storage.cancellation import pause
from shardckpt.storage.explain import OUT_OF_SPACE, detail_of
from shardckpt.storage.location import Location
from shardckpt.text import log


def await_files(folder: Location, sizes: dict[str, int], deadline: float) -> None:
    def await_one(name: str) -> None:
        entry = (folder / name).stat()
        while problem := size_problem(folder / name, entry, sizes[name]):
            if time.monotonic() > deadline:
                raise OSError(errno.EIO, f"A file that was written cannot be seen: {problem}")
            pause(0.1)
            entry = (folder / name).stat_afresh()

    fan_out(folder, await_one, sizes)


class Commit:
    def __init__(self, team: Team, options: WriteOptions, slots: SlotPool) -> None:
        self._team, self._options, self._slots = team, options, slots
        self.may_have_happened = False  # from then on, a failure must not delete or move the checkpoint
        self.is_forbidden_to_delete = False
        self._listed: set[str] = set()

    def see(self, claim: Claim, files: dict[str, int]) -> None:
        """Waits until every name shows, which on a network mount may take a while. Each rank has seen to its sizes."""
        claim.check()
        deadline = time.monotonic() + self._team.patience
        self._listed = claim.folder.names()
        unseen = {name: files[name] for name in files.keys() - self._listed}
        await_files(claim.folder, unseen, deadline)

    def complete(self, claim: Claim, manifest: bytes, files: dict[str, int]) -> None:
        if self._options.pin_label:
            (claim.folder / pin_file(self._options.pin_label)).touch()
        claim.folder.sync()
        self._team.commit_or_fail()
        self._write_manifest(claim, manifest)
        try:
            claim.remove_content(but=files, listed=self._listed)
            claim.unmark()
        except OSError as error:
            self.is_forbidden_to_delete = isinstance(error, PermissionError)
            if not self.is_forbidden_to_delete:
                log.warning("%s is committed, but could not be tidied: %s.", claim.folder, detail_of(error))
            with suppress(OSError):
                claim.note_commit()

    def _write_manifest(self, claim: Claim, data: bytes) -> None:
        file = claim.folder / names.MANIFEST
        self.may_have_happened = True
        try:
            write_checked(file, data, self._options.verify, self._slots)
        except OSError as error:
            if error.errno in OUT_OF_SPACE and not isinstance(examine(claim.folder), Committed):
                file.remove()
                self.may_have_happened = False
            raise
        claim.folder.sync()
        try:
            claim.check()
        except OSError as error:
            if error.errno == errno.ECANCELED:  # its shards are being deleted
                file.remove()
            raise
