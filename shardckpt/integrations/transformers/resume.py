"""One resume of a Trainer, on every rank. The checkpoint is read once, in the parts that the Trainer asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list

import shardckpt
from shardckpt.api.load import load_entries
from shardckpt.api.runs import delete_run
from shardckpt.api.session import current_session
from shardckpt.integrations.transformers.choice import Job, Start, StartChoice
from shardckpt.integrations.transformers.files import own_weight_files
from shardckpt.run.trainer.stock import ARGUMENTS_FILE, STATE_KEY
from shardckpt.state.target import MODEL, Target
from shardckpt.storage.location import locate
from shardckpt.text import log


class StartOver(Exception):
    """The checkpoint has proved damaged. This unwinds the Trainer, which has counted on its step by now."""


class Resume:
    def __init__(self, wanted: str | bool, job: Job, is_first_rank: bool) -> None:
        self._wanted, self._job, self._is_first_rank = wanted, job, is_first_rank
        self._choice: StartChoice | None = None
        self.damage: str | None = None
        self._loaded: set[str] = set()
        self._offered: set[str] = set()

    def choose(self) -> None:
        """Sets `start` to the newest checkpoint that is not known to be damaged."""
        (chosen,) = broadcast_object_list([self._chosen() if self._is_first_rank else None])
        if isinstance(chosen, Exception):
            raise chosen
        self.start: Start = chosen
        self.damage, self._loaded = None, set()
        self._offered.add(chosen.folder)

    def _chosen(self) -> Start | Exception:
        try:
            self._choice = self._choice or StartChoice(self._wanted, self._job)
            if not self._choice.newest_first:
                return ValueError(f"No valid checkpoint found in output directory ({self._job.output})")
            return self._choice.start(self.damage)
        except Exception as error:  # the other ranks are waiting
            return error

    def has_offered(self, folder: object) -> bool:
        return str(folder) in self._offered

    def is_ours(self, folder: object) -> bool:
        """Whether that is the folder being resumed from, and it is for us to load."""
        return bool(self.start.checkpoint) and str(folder) == self.start.folder

    @property
    def checkpoint_elsewhere(self) -> str | None:
        """The checkpoint, if it is another job's, where a save would not look for shards to link."""
        is_own = locate(self.start.folder).parent in (self._job.output, self._job.fallback)
        return None if is_own or self.start.is_converted else self.start.checkpoint

    def load(self, state: dict[str, Any], only_weights: bool = False) -> None:
        """Whatever of the state has not been loaded yet."""
        if self.damage:
            raise StartOver
        start = self.start
        wanted = ({MODEL} if only_weights else set(Target(state, current_session().frameworks).keys)) - self._loaded
        self._loaded |= wanted
        if absent := sorted(wanted - {MODEL, "engine", *start.keys}):
            log.warning("%s has no %s, which will start afresh.", start.folder, " and no ".join(absent))
        wanted -= {*absent, *(("engine",) if "optimizer" in absent else ())}
        if not (wanted and start.checkpoint):
            return
        # DeepSpeed leaves a PEFT model's frozen weights out.
        strict = not (start.is_converted and self._job.has_frozen_weights)
        try:
            load_entries(state, start.checkpoint, wanted, strict=strict)
        except shardckpt.DamagedError as error:
            self.damage = str(error)
            raise StartOver from error

    def load_generators(self) -> None:
        if self.start.checkpoint and "optimizer" in self.start.keys:  # as the stock Trainer saves both or neither
            shardckpt.resume({STATE_KEY: None}, self.start.checkpoint)

    def begin_anew(self, with_weights: bool) -> None:
        """The Trainer makes a new optimizer each time that it enters its loop."""
        self._loaded &= set() if with_weights else {MODEL}

    def close(self) -> None:
        if self._is_first_rank and self.start.is_converted:
            delete_run(Path(str(self.start.checkpoint)).parent)

    @contextmanager
    def forgiving(self, entry: str) -> Iterator[None]:
        """For a subclass's hook that misses a file: `entry` took its place, or the folder has no small files."""
        try:
            yield
        except (OSError, ValueError) as error:
            folder = locate(self.start.folder)
            files = folder.list()
            is_replaced = entry not in self._loaded and not own_weight_files(folder.path)
            is_expected = self.start.checkpoint and (is_replaced or ARGUMENTS_FILE not in files)
            if isinstance(error, shardckpt.ShardckptError) or not is_expected:
                raise
            log.warning("The Trainer subclass finds no state of its own in %s, and goes on: %r", folder, error)
