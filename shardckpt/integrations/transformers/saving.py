"""One save of a Trainer: its small files, the checkpoint, and what follows the commit."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState

import shardckpt
from shardckpt.api.session import current_session
from shardckpt.arguments import checked, checked_save_options
from shardckpt.conversion.verify import check_stock
from shardckpt.format import names
from shardckpt.format.beside import Beside
from shardckpt.format.manifest import Metrics
from shardckpt.integrations.transformers import files
from shardckpt.integrations.transformers.digests import SmallFileDigests
from shardckpt.integrations.transformers.export import export
from shardckpt.integrations.transformers.files import StockFiles
from shardckpt.integrations.transformers.stand_ins import Layout
from shardckpt.run.listing import Run
from shardckpt.run.owners import QUIET_SECONDS
from shardckpt.run.retention import soundest
from shardckpt.run.scanning import Scanner
from shardckpt.run.trainer.output import OutputDir, TrainerOutput, number_of
from shardckpt.run.trainer.stock import STATE_FILE, STATE_KEY, UNFINISHED
from shardckpt.run.verify import findings_in
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, locate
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

# Takes a checkpoint, if it is to use the real weights, and the folder to write to.
WriteFiles = Callable[[Path | str | None, Path], None]


class Saver:
    """What lasts from one save to the next."""

    def __init__(self, is_async: bool, exports: bool, options: Mapping[str, Any] | None) -> None:
        options = checked_save_options(options)
        checked({"async_save": is_async, "export": exports})
        allowed = _SAVE_OPTIONS + (_ASYNC_OPTIONS if is_async else ())
        if unknown := sorted(options.keys() - allowed):
            raise shardckpt.UsageError(f"save_options takes {', '.join(allowed)}; not {some_of(unknown)}.")
        self.is_async, self.exports, self.options = is_async, exports, dict(options)
        self.fallback = locate(options["fallback"]) if options.get("fallback") else None
        if self.fallback and self.fallback.is_remote:
            raise shardckpt.UsageError("The Trainer resumes only from a local folder, so fallback cannot be a URL.")
        self.reuse_from: str | None = None
        self.last: Save | None = None  # until the callbacks have heard of it
        self.unpushed: Save | None = None
        self.can_write_small_files = True
        self.has_saved = self._has_warned = False

    def warn_if_bypassed(self, subclass: str) -> None:
        if not (self.has_saved or self._has_warned):
            self._has_warned = True
            log.warning("The _save_checkpoint of %s does not call super(), so shardckpt does not save it.", subclass)

    def holder_of(self, folder: str | Path) -> Path:
        """The `checkpoint-N` that has this step's checkpoint, which may be that of the fallback."""
        given = locate(folder)
        if not self.fallback or Run(given, scanner=Scanner(closely=False)).committed:
            return Path(folder)
        output = TrainerOutput(given.parent, self.fallback, scanner=Scanner(closely=False))
        spare = self.fallback / given.name
        return Path(spare.path if any(f.location.parent == spare for f in output.committed) else folder)

    def step_of(self, folder: str | None, output: Path) -> int | None:
        """None unless it is a `checkpoint-N` of this job."""
        runs = (locate(output).physical, self.fallback and self.fallback.physical)
        if folder and locate(folder).parent.physical in runs:
            return names.parse_trainer_folder(Path(folder).name)
        return None

    def keep_only(self, best: str, output: Path, last_step: int) -> None:
        """With a limit of 1, training ends with the best checkpoint alone, if that is intact and finite. Pins stay."""
        step, workspace = self.step_of(best, output), current_session().workspace
        with explaining(f"prune {output}"):
            run = TrainerOutput(locate(output), self.fallback)
            kept = next((folder for folder in run.committed if number_of(folder) == step), None)
            if kept is None or findings_in(kept, workspace, check_stock=check_stock):
                return log.warning("The best checkpoint, %s, is damaged or not this job's, so the last stays.", best)
            finite = soundest([each for each in run.committed if not each.problem]) if kept.summary.nan else []
            for folder in run.committed:
                is_spared = folder in finite or folder.pins or folder.problem or folder.needs_upgrade
                if not is_spared and number_of(folder) != step and number_of(folder) <= last_step:
                    run.delete(folder, QUIET_SECONDS)


class Save:
    def __init__(self, saver: Saver, output: Path, step: int, epoch: float | None, has_optimizer: bool) -> None:
        self._saver, self._output, self.step, self.epoch = saver, output, step, epoch
        self._has_optimizer = has_optimizer
        self.folder = output / names.trainer_folder(step)
        self._stock_files = StockFiles(self.folder)
        self.layout: Layout | None = None  # where the weights are yet to be exported
        self.whole_folder: Path | None = None  # once all its files are in place
        self._unwritten: WriteFiles | None = None
        self._digests: SmallFileDigests | None = None  # on the first rank
        self._future: Future[shardckpt.SaveResult] | None = None

    def make_folder(self, is_first_rank: bool) -> None:
        """A subclass's hooks expect it on every rank. The note lets pruning clear it away if the save fails."""
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            if is_first_rank and not any(self.folder.iterdir()):
                (self.folder / UNFINISHED).touch()

    def write_small_files(self, write: WriteFiles) -> None:
        """Before the commit, so that no checkpoint is without them. After it, if they need room or the real weights."""
        if (self.folder / STATE_FILE).exists():  # they belong to the checkpoint that is there, until it is replaced
            self._unwritten = write
            return
        try:
            files.write_small_files(self.folder, partial(write, None))
        except Exception:  # each library has an error of its own for a full disk
            self._unwritten, self.layout = write, None

    def commit(
        self, target: dict[str, Any], limit: int | None, best_and_former: Iterable[str | None], metrics: Metrics
    ) -> None:
        saver, self._state = self._saver, target.get(STATE_KEY)
        self._digests = None if self._state is None else SmallFileDigests(self.folder, self._state)
        self._is_settled = not (self._unwritten or self._stock_files or (self.folder / STATE_FILE).exists())
        best, former_best = (saver.step_of(folder, self._output) for folder in best_and_former)
        output = OutputDir(str(self._output), check_stock, best, former_best, self._before_commit)
        keep = limit if limit and limit > 0 else None
        options = {
            "step": self.step,
            "keep": keep,
            "metrics": metrics,
            "reuse_from": saver.reuse_from,
            **saver.options,
        }
        saver.reuse_from = None
        saver.has_saved = True
        saver.last = self
        if not saver.is_async:
            return self._finish(shardckpt.save(target, output, **options))
        future = shardckpt.save_async(target, output, **options)
        if self._unwritten and saver.can_write_small_files:  # the Trainer's objects are for this thread alone
            return self._finish(future.result())
        self._unwritten, self._future = None, future
        future.add_done_callback(self._finish_if_saved)

    def _before_commit(self, checkpoint: Location) -> Beside:
        return self._digests.before_commit(checkpoint, self._is_settled) if self._digests else {}

    @contextmanager
    def around_callbacks(self) -> Iterator[None]:
        """A subclass may have added files since the save, and a callback may change them."""
        if self._digests:
            with suppress(OSError):
                self._digests.close_the_list()
        yield
        if self._future:
            self._future.add_done_callback(self._amend_if_saved)
        else:
            self._amend()

    def _amend_if_saved(self, future: Future[shardckpt.SaveResult]) -> None:
        if Future.exception(future) is None:
            self._amend()

    def _amend(self) -> None:
        try:
            if self._digests:
                self._digests.amend()
        except (OSError, shardckpt.ShardckptError) as error:
            log.warning("%s is saved, but its small files are not all in order: %s", self.folder, error)

    def _finish_if_saved(self, future: Future[shardckpt.SaveResult]) -> None:
        # Not the future's own methods, which would count as having seen an error: the next save has to raise it.
        if Future.exception(future) is None:
            self._finish(Future.result(future))

    def _finish(self, result: shardckpt.SaveResult) -> None:
        folder = Path(result.path).parent
        if self._unwritten and self._saver.can_write_small_files:
            self._write_late(folder, self._unwritten, result.path)
        if self._state is None:  # the first rank alone has it
            return
        try:
            self._stock_files.remove()
            with suppress(PermissionError):  # beside a committed checkpoint the note means nothing
                (locate(folder) / UNFINISHED).remove()
            self._export(result.path)
            files.write_state_file(folder, self._state)  # last, as other programs take it for the end of the save
        except (OSError, shardckpt.ShardckptError) as error:
            log.warning("%s is saved, but tidying up after it failed: %s", folder, error)
        self._amend()
        self.whole_folder = folder

    def _write_late(self, folder: Path, write: WriteFiles, checkpoint: Path | str) -> None:
        with suppress(Exception):
            return files.write_small_files(folder, partial(write, None))
        self.layout = None
        try:
            files.write_small_files(folder, partial(write, checkpoint))
        except Exception as error:
            self._saver.can_write_small_files = False
            log.warning("%s is saved without its tokenizer, config and arguments: %r", folder, error)

    def _export(self, checkpoint: Path | str) -> None:
        if not self._digests:
            return
        folder = locate(checkpoint).parent
        try:
            check_space = self._saver.options.get("check_space", True)
            exported = export(checkpoint, self.layout, self._has_optimizer, check_space)
        except Exception as error:  # also whatever a model's own code raises: the checkpoint is safe
            log.warning("%s is saved, but without weights for from_pretrained: %s", folder, error)
        else:
            self._digests.note_export(folder, exported)


def state_as_json(state: Any, callbacks: list[Any]) -> str:
    """The text of trainer_state.json, with the callbacks' state brought up to date."""
    saved = state.stateful_callbacks
    for callback in callbacks:
        if isinstance(callback, ExportableState):
            name = type(callback).__name__
            saved[name] = [*saved[name], callback.state()] if isinstance(saved.get(name), list) else callback.state()
    return json.dumps(dataclasses.asdict(state), indent=2, sort_keys=True) + "\n"
