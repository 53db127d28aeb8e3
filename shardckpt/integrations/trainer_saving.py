"""One save of a Trainer: its small files, the checkpoint, and what follows the commit."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState

import shardckpt
from shardckpt.conversion.verify import check_stock
from shardckpt.format import names
from shardckpt.integrations import trainer_files
from shardckpt.integrations.trainer_files import StockFiles
from shardckpt.run.claims import QUIET_SECONDS
from shardckpt.run.folders import Folder
from shardckpt.run.listing import Run
from shardckpt.run.stock import STATE_KEY
from shardckpt.run.trainer_output import OutputDir, TrainerOutput, number_of
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import locate
from shardckpt.text import log, some_of

_SAVE_OPTIONS = (
    "check_space",
    "compress",
    "fallback",
    "progress",
    "reuse",
    "timeout",
    "trainable_only",
    "verify",
    "wait_for_space",
)
_ASYNC_OPTIONS = ("overlap", "memory_budget", "device_budget")


class Saver:
    """What lasts from one save to the next."""

    def __init__(self, is_async: bool, options: Mapping[str, Any]) -> None:
        allowed = _SAVE_OPTIONS + (_ASYNC_OPTIONS if is_async else ())
        if unknown := sorted(options.keys() - allowed):
            raise shardckpt.UsageError(f"save_options takes {', '.join(allowed)}; not {some_of(unknown)}.")
        self.is_async, self.options = is_async, dict(options)
        self.fallback = locate(options["fallback"]) if options.get("fallback") else None
        if self.fallback and self.fallback.is_remote:
            raise shardckpt.UsageError("The Trainer resumes only from a local folder, so fallback cannot be a URL.")
        self.reuse_from: str | None = None
        self.can_write_small_files = True
        self.has_saved = self._has_warned = False

    def warn_if_bypassed(self, subclass: str) -> None:
        if not (self.has_saved or self._has_warned):
            self._has_warned = True
            log.warning("The _save_checkpoint of %s does not call super(), so shardckpt does not save it.", subclass)

    def holder_of(self, folder: str | Path) -> Path:
        """The `checkpoint-N` that has this step's checkpoint, which may be that of the fallback."""
        given = locate(folder)
        if not self.fallback or Run(given).committed:
            return Path(folder)
        output = TrainerOutput(given.parent, self.fallback)
        spare = self.fallback / given.name
        return Path(spare.path if any(f.location.parent == spare for f in output.committed) else folder)

    def step_of(self, folder: str | None, output: Path) -> int | None:
        """None unless it is a `checkpoint-N` of this job."""
        if folder and locate(folder).parent.physical in (
            locate(output).physical,
            self.fallback and self.fallback.physical,
        ):
            return names.parse_trainer_folder(Path(folder).name)
        return None

    def keep_only(self, best: str, output: Path, last_step: int) -> None:
        """With a limit of 1, training ends with the best checkpoint alone. Pinned and damaged ones stay too."""

        def goes(folder: Folder) -> bool:
            is_spared = folder.pins or folder.problem or folder.needs_upgrade or number_of(folder) > last_step
            return not is_spared and number_of(folder) != self.step_of(best, output)

        with explaining(f"prune {output}"):
            run = TrainerOutput(locate(output), self.fallback)
            for folder in filter(goes, run.committed):
                run.delete(folder, QUIET_SECONDS)


class Save:
    def __init__(self, saver: Saver, output: Path, step: int) -> None:
        self._saver, self._output, self._step = saver, output, step
        self.folder = output / names.trainer_folder(step)
        self._stock_files = StockFiles(self.folder)
        self._unwritten: Callable[[str], None] | None = None

    def write_small_files(self, save_without_weights: Callable[[str], None]) -> None:
        """Before the commit, so that no checkpoint is without them, or after it if the save first has to make room."""
        try:
            trainer_files.write_small_files(self.folder, save_without_weights)
        except Exception:  # each library has an error of its own for a full disk
            self._unwritten = save_without_weights

    def commit(self, target: dict[str, Any], limit: int | None, best: str | None, former_best: str | None) -> None:
        saver, self._state = self._saver, target.get(STATE_KEY)
        favourites = (saver.step_of(folder, self._output) for folder in (best, former_best))
        output = OutputDir(str(self._output), check_stock, *favourites)
        keep = limit if limit and limit > 0 else None
        options = {"step": self._step, "keep": keep, "reuse_from": saver.reuse_from, **saver.options}
        saver.reuse_from, saver.has_saved = None, True
        if not saver.is_async:
            return self._finish(shardckpt.save(target, output, **options))
        future = shardckpt.save_async(target, output, **options)
        if self._unwritten and saver.can_write_small_files:  # the Trainer's objects are for this thread alone
            return self._finish(future.result())
        self._unwritten = None
        future.add_done_callback(self._finish_if_saved)

    def _finish_if_saved(self, future: Future[shardckpt.SaveResult]) -> None:
        # Not the future's own methods, which would count as having seen an error: the next save has to raise it.
        if Future.exception(future) is None:
            self._finish(Future.result(future))

    def _finish(self, result: shardckpt.SaveResult) -> None:
        folder = Path(result.path).parent
        if self._unwritten and self._saver.can_write_small_files:
            try:
                trainer_files.write_small_files(folder, self._unwritten)
            except Exception as error:
                self._saver.can_write_small_files = False
                log.warning("%s is saved without its tokenizer, config and arguments: %r", folder, error)
        if self._state is None:  # the first rank alone has it
            return
        try:
            self._stock_files.remove()
            trainer_files.write_state_file(folder, self._state)
            trainer_files.copy_missing(Path(locate(self.folder).path), folder)
        except shardckpt.ShardckptError as error:
            log.warning("%s is saved, but tidying up after it failed: %s", folder, error)


def state_as_json(state: Any, callbacks: list[Any]) -> str:
    """The text of trainer_state.json, with the callbacks' state brought up to date."""
    saved = state.stateful_callbacks
    for callback in callbacks:
        if isinstance(callback, ExportableState):
            name = type(callback).__name__
            saved[name] = [*saved[name], callback.state()] if isinstance(saved.get(name), list) else callback.state()
    return json.dumps(dataclasses.asdict(state), indent=2, sort_keys=True) + "\n"
