"""A drop-in Hugging Face Trainer. It has no storage hook, so this module holds every use of its private methods."""

import dataclasses
import inspect
import json
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from accelerate.utils import broadcast_object_list
from transformers.trainer_callback import ExportableState

import shardckpt
from shardckpt.integrations import trainer_folders
from shardckpt.integrations.trainer_folders import STATE_KEY, newest_in
from shardckpt.state.target import Target
from shardckpt.text import log, some_of

__all__ = ["Trainer", "TrainerMixin"]

_TESTED_VERSION = "5.27"
_PRIVATE_METHODS = {
    "_save_checkpoint": ("model", "trial"),
    "_load_from_checkpoint": ("resume_from_checkpoint",),
    "_prepare_for_training": ("max_steps", "train_dataloader", "resume_from_checkpoint"),
    "_load_rng_state": ("checkpoint",),
    "_load_best_model": (),
    "_finalize_training": (),
    "_get_output_dir": ("trial",),
}
_SAVE_OPTIONS = (
    "compress",
    "verify",
    "trainable_only",
    "reuse",
    "check_space",
    "wait_for_space",
    "progress",
    "timeout",
)
_ASYNC_OPTIONS = ("overlap", "memory_budget", "device_budget")

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class TrainerMixin(_Base):
    """Put it before any Trainer subclass: `class Mine(TrainerMixin, Seq2SeqTrainer): pass`."""

    def __init__(
        self, *args: Any, async_save: bool = False, save_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        _require_private_methods()
        self._async_save, self._save_options = async_save, dict(save_options or {})
        allowed = _SAVE_OPTIONS + (_ASYNC_OPTIONS if async_save else ())
        if unknown := sorted(self._save_options.keys() - allowed):
            raise shardckpt.UsageError(f"save_options takes {', '.join(allowed)}; not {some_of(unknown)}.")
        self._previous_folder: Path | None = None
        super().__init__(*args, **kwargs)
        if self.args.push_to_hub and self.args.hub_strategy != "end":
            log.warning("Checkpoints are not pushed to the Hub. save_model() and push_to_hub() still push the model.")
        if self.args.enable_jit_checkpoint and self.args.world_size > 1:
            log.warning(
                "enable_jit_checkpoint lets ranks save at different steps, which fails. Use shardckpt.Preemption."
            )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._previous_folder = None
        if resume_from_checkpoint:
            resume_from_checkpoint = self._choose_folder(resume_from_checkpoint)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _choose_folder(self, wanted: Any) -> Any:
        outcome = [wanted]
        if self.is_world_process_zero():
            folders = (
                [*trainer_folders.by_step(Path(self.args.output_dir)).values()] if wanted is True else [Path(wanted)]
            )
            try:
                if folders:  # otherwise the stock Trainer has its own error
                    outcome = [str(trainer_folders.newest_intact(folders, not self.args.save_only_model))]
            except shardckpt.ShardckptError as error:
                outcome = [error]
        (chosen,) = broadcast_object_list(outcome)
        if isinstance(chosen, Exception):
            raise chosen
        return chosen

    def _training_state(self) -> dict[str, Any]:
        state = {"model": self.model_wrapped if self.is_deepspeed_enabled else self.model}
        if not self.is_deepspeed_enabled:
            state["optimizer"] = self.optimizer
        if not self.is_deepspeed_enabled or self.model_wrapped.lr_scheduler is None:
            state["scheduler"] = self.lr_scheduler
        if self.accelerator.scaler is not None:
            state["scaler"] = self.accelerator.scaler
        return state

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        shardckpt.wait()  # the last save's rotation may still be reading the folders
        output, step = Path(self._get_output_dir(trial=trial)), self.state.global_step
        folder = output / f"checkpoint-{step}"
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        best = output / f"checkpoint-{self.state.best_global_step}"
        if best == folder or best.exists():
            self.state.best_model_checkpoint = str(best)
        target = {"model": self.model} if self.args.save_only_model else self._training_state()
        if self.is_world_process_zero():  # its logs differ from the other ranks'
            target[STATE_KEY] = self._state_as_json()
        options = {"step": step, "keep": 1, "reuse_from": self._previous_folder, **self._save_options}
        tidy = partial(self._tidy, folder, step, target.get(STATE_KEY), self.state.best_model_checkpoint)
        if self._async_save:
            shardckpt.save_async(target, folder, **options).add_done_callback(partial(_if_saved, tidy))
        else:
            shardckpt.save(target, folder, **options)
            tidy()

    def _state_as_json(self) -> str:
        saved = self.state.stateful_callbacks
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                saved[name] = (
                    [*saved[name], callback.state()] if isinstance(saved.get(name), list) else callback.state()
                )
        return json.dumps(dataclasses.asdict(self.state), indent=2, sort_keys=True) + "\n"

    def _tidy(self, folder: Path, step: int, state: str | None, best: str | None) -> None:
        self._previous_folder = folder
        if state is not None:
            try:
                trainer_folders.rotate(folder.parent, step, self.args.save_total_limit, best)
                trainer_folders.remove_stock_files(folder)
                trainer_folders.write_state_file(folder, state)
            except shardckpt.ShardckptError as error:
                log.warning("%s is saved, but tidying up after it failed: %s", folder, error)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not newest_in(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if not (resume_from_checkpoint and newest_in(resume_from_checkpoint)):
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        # Without the folder, because DeepSpeed is loaded by a function that no subclass can replace.
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        if self.args.save_only_model:
            log.warning("With save_only_model, the optimizer and the scheduler start afresh.")
            self._load_weights(resume_from_checkpoint)
        else:
            shardckpt.load(self._training_state(), resume_from_checkpoint, step=self.state.global_step)
        self._previous_folder = Path(resume_from_checkpoint)
        return prepared

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint and newest_in(checkpoint):
            shardckpt.resume({STATE_KEY: None}, checkpoint)
        else:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        if newest_in(self.state.best_model_checkpoint):
            self._load_weights(self.state.best_model_checkpoint)
        else:
            super()._load_best_model()

    def _load_weights(self, folder: str) -> None:
        model = self._training_state()["model"]
        shardckpt.load(model, folder, skip=[key for key in Target(model).root if key != "model"])

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        shardckpt.wait()
        return super()._finalize_training(*args, **kwargs)


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers.Trainer, with its checkpoints written by shardckpt."""


def _if_saved(tidy: Any, future: Future[shardckpt.SaveResult]) -> None:
    # Not future.exception(), which would count as having seen the error: the next save has to raise it.
    if Future.exception(future) is None:
        tidy()


def _require_private_methods() -> None:
    for name, parameters in _PRIVATE_METHODS.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None or tuple(inspect.signature(method).parameters)[1 : len(parameters) + 1] != parameters:
            raise shardckpt.UnsupportedError(
                f"The Trainer of transformers {transformers.__version__} has no {name}({', '.join(parameters)}), which "
                f"shardckpt relies on. Install transformers {_TESTED_VERSION}, or upgrade shardckpt."
            )
