"""Copies a Checkpointer's local checkpoints to its durable folder, one after another, on a thread of their own."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from shardckpt.api.checkpointer.alarm import Alarm
from shardckpt.format.manifest import with_fields
from shardckpt.host import machine
from shardckpt.host.workspace import Workspace
from shardckpt.nodes.gathering import Offer
from shardckpt.nodes.spread import TierDir, joined, locate_run
from shardckpt.ranks.team import Team
from shardckpt.run.listing import Run
from shardckpt.run.scanning import Scanner
from shardckpt.run.selectors import one_checkpoint
from shardckpt.saving.commit.history import RunHistory
from shardckpt.saving.commit.transaction import SaveResult, Transaction
from shardckpt.saving.draft import Outcome
from shardckpt.saving.options import WriteOptions
from shardckpt.storage.explain import explaining
from shardckpt.text import byte_size, log


@dataclass(eq=False)
class _Upload:
    step: int
    local_save: Future[SaveResult] | None  # None for one that was there at the start
    is_kept_for_good: bool
    has_begun: bool = False

    @property
    def is_ready(self) -> bool:
        return not self.local_save or (self.local_save.done() and not self.local_save.exception())


class Uploads:
    """Every rank adds the same steps. Only the first rank's list counts, and it tells the others which to leave out."""

    def __init__(
        self, local: TierDir, options: WriteOptions, new_team: Callable[[], Team], workspace: Workspace, alarm: Alarm
    ) -> None:
        self._local, self._new_team, self._workspace, self._alarm = local, new_team, workspace, alarm
        self._options = replace(options, compress=False, progress=None)  # the shards go as they are
        self._history, self._lock = RunHistory(), threading.Lock()
        self._thread = ThreadPoolExecutor(1, "shardckpt-upload")
        self._open: list[_Upload] = []
        self._last: Future[None] | None = None
        self.failures: list[Exception] = []  # since the last that worked

    @property
    def steps(self) -> list[int]:
        """Those that are waiting or under way."""
        return [upload.step for upload in self._open]

    def add(self, step: int, local_save: Future[SaveResult] | None) -> None:
        every = self._options.retention.keep_every
        upload = _Upload(step, local_save, is_kept_for_good=bool(every and step % every == 0))
        with self._lock:
            self._open = [*self._open, upload]
            self._alarm.note_start(0)
        self._last = self._thread.submit(self._run, upload, self._new_team())

    def drop_all_but(self, newest: int) -> None:
        """Of those that wait. A step that `keep_every` keeps is never dropped."""
        with self._lock:
            ready = [upload for upload in self._open if upload.is_ready]
            dropped = [upload for upload in ready[:-newest] if not (upload.has_begun or upload.is_kept_for_good)]
            self._open = [upload for upload in self._open if upload not in dropped]
        for upload in dropped:
            log.info("Step %d stays in the local tier: a newer one is waiting to be uploaded.", upload.step)

    def wait(self) -> None:
        if self._last:
            self._last.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _run(self, upload: _Upload, team: Team) -> None:
        seconds = 0.0
        local_save = upload.local_save
        try:
            if local_save and local_save.exception():  # which waits for it
                return
            if result := self._copy(upload, team):
                seconds = result.seconds + (local_save.result().seconds if local_save else 0)
                self.failures = []
                if team.rank == 0:
                    size = byte_size(result.bytes_written + result.bytes_reused)
                    message = "Uploaded %s to the durable tier: step %d, %s, in %.2f s."
                    log.info(message, result.path, upload.step, size, result.seconds)
        except Exception as error:
            log.error("Step %d has not reached %s: %s", upload.step, self._options.places.dir, error)
            self.failures = [*self.failures, error]
        finally:
            with self._lock:
                self._open = [each for each in self._open if each is not upload]
                self._alarm.note_end(seconds, 0)
                self._alarm.is_busy = bool(self._open)

    def _copy(self, upload: _Upload, team: Team) -> SaveResult | None:
        source, began = locate_run(self._local), time.monotonic()

        def offer(_: object) -> Offer | None:
            with self._lock:
                upload.has_begun = upload in self._open
            if not upload.has_begun:
                return None
            return Offer.of(source, one_checkpoint(Run(source, scanner=Scanner(closely=False)), upload.step))

        with team, explaining(f"upload from {source}"), joined(source, team, self._workspace):
            if not (chosen := team.exchange(None, offer)):
                return None
            draft = chosen.draft(source, team, self._workspace, partial(_as_saved_there, chosen.manifest))
            with Transaction(team, upload.step, self._options, self._workspace, self._history) as transaction:
                transaction.began = began
                return transaction.run(draft, threads=machine.threads(in_background=True))


def _as_saved_there(manifest: bytes, outcome: Outcome) -> bytes:
    sequence, run = outcome.identity
    return with_fields(manifest, sequence=sequence, run=run, home=outcome.home, saved_for=outcome.saved_for)
