"""A drop-in Hugging Face Trainer. It has no storage hook, so this module holds every use of its private methods."""

import inspect
import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
import transformers

import shardckpt
from shardckpt.format import names
from shardckpt.integrations.trainer_choice import Job
from shardckpt.integrations.trainer_resume import Resume, StartOver
from shardckpt.integrations.trainer_saving import Save, Saver, state_as_json
from shardckpt.run.listing import Run
from shardckpt.run.stock import STATE_KEY
from shardckpt.state.frameworks.huggingface import adapter_configs
from shardckpt.state.module_view import ModuleView
from shardckpt.state.target import MODEL, Target
from shardckpt.storage.location import locate
from shardckpt.text import log

__all__ = ["Trainer", "TrainerMixin"]

_TESTED_VERSION = "5.27"
_PRIVATE_METHODS = {
    "_inner_training_loop": ("batch_size", "args", "resume_from_checkpoint"),
    "_get_output_dir": ("trial",),
    "_save_checkpoint": ("model", "trial"),
    "_save": ("output_dir", "state_dict"),
    "_save_optimizer_and_scheduler": ("output_dir",),
    "_save_scaler": ("output_dir",),
    "_save_rng_state": ("output_dir",),
    "_load_from_checkpoint": ("resume_from_checkpoint",),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_load_rng_state": ("checkpoint",),
    "_load_best_model": (),
}


class _Storage(transformers.Trainer):
    """It stands right above the stock Trainer, so a subclass's hooks run, and their calls of super() end here."""

    optimizer: Any
    lr_scheduler: Any
    _saver: Saver
    _saving: Save | None = None  # during _save_checkpoint
    _resume: Resume | None = None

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
        shardckpt.wait()  # the last save may still be moving files
        output, state = Path(self._get_output_dir(trial=trial)), self.state
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        self._saving = save = Save(self._saver, output, state.global_step)
        try:
            self.save_model(str(save.folder), _internal_call=True)
            if not self.args.save_only_model:
                self._save_optimizer_and_scheduler(str(save.folder))
                self._save_scaler(str(save.folder))
                self._save_rng_state(str(save.folder))
        finally:
            self._saving = None
        former_best = state.best_model_checkpoint
        best = self._saver.holder_of(output / names.trainer_folder(state.best_global_step))
        if state.best_global_step == state.global_step or best.exists():
            state.best_model_checkpoint = str(best)
        target = {"model": self.model} if self.args.save_only_model else self._training_state()
        if self.is_world_process_zero():  # its logs differ from the other ranks'
            target[STATE_KEY] = state_as_json(state, [*self.callback_handler.callbacks, self.control])
        save.commit(target, self.args.save_total_limit, state.best_model_checkpoint, former_best)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self._is_saving_to(output_dir):
            return super().save_model(output_dir, _internal_call)
        with suppress(OSError):  # a subclass's hooks expect it on every rank
            os.makedirs(str(output_dir), exist_ok=True)
        if self._saving and self.args.should_save:
            self._saving.write_small_files(self._save_without_weights)

    def _save_without_weights(self, folder: str) -> None:
        # PEFT looks up the names of its modules, and transformers takes an empty dict.
        keys = ModuleView(self.model).keys.values() if adapter_configs(self.model) else ()
        self._save(folder, state_dict={key: torch.empty(0) for key in keys})

    def _is_saving_to(self, folder: str | None) -> bool:
        return self._saving is not None and folder is not None and Path(folder) == self._saving.folder

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._is_saving_to(output_dir):
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self._is_saving_to(output_dir):
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._is_saving_to(output_dir):
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if self._resume and self._resume.is_ours(resume_from_checkpoint):
            with suppress(StartOver):  # this may be before the training loop, which looks for damage as it begins
                self._resume.load({"model": self.model}, only_weights=True)
        elif not self._load_weights_if_ours(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._resume and self._resume.is_ours(checkpoint):
            self._resume.load(self._training_state())
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._resume and self._resume.is_ours(checkpoint) and not self._resume.start.is_converted:
            self._resume.load_generators()
        else:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        shardckpt.wait()
        self.state.best_model_checkpoint = best = str(self._saver.holder_of(self.state.best_model_checkpoint))
        if not self._load_weights_if_ours(best):
            super()._load_best_model()

    def _load_weights_if_ours(self, folder: str) -> bool:
        if is_ours := not all(each.is_debris for each in Run(locate(folder)).folders):
            model = self._training_state()["model"]
            shardckpt.load(model, folder, skip=Target(model).root.keys() - {MODEL})
        return is_ours


if TYPE_CHECKING:
    _Base = _Storage
else:
    _Base = object


class TrainerMixin(_Base):
    """Put it before any Trainer subclass: `class Mine(TrainerMixin, Seq2SeqTrainer): pass`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if issubclass(cls, transformers.Trainer) and not issubclass(cls, _Storage):
            bases = tuple(_Storage if base is transformers.Trainer else base for base in cls.__bases__)
            cls.__bases__ = bases if _Storage in bases else (*bases, _Storage)

    def __init__(
        self, *args: Any, async_save: bool = False, save_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        _require_private_methods()
        self._saver = Saver(async_save, save_options or {})
        self._hidden_limit: int | None = None
        super().__init__(*args, **kwargs)
        if self.args.push_to_hub and self.args.hub_strategy != "end":
            log.warning("Checkpoints are not pushed to the Hub. save_model() and push_to_hub() still push the model.")
        if getattr(self.args, "enable_jit_checkpoint", False) and self.args.world_size > 1:
            log.warning(
                "enable_jit_checkpoint lets ranks save at different steps, which fails. Use shardckpt.Preemption."
            )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not resume_from_checkpoint:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        job = Job(
            locate(self.args.output_dir),
            self._saver.fallback,
            zero_ranks=self.args.world_size if self.is_deepspeed_enabled else None,
            needs_optimizer=not self.args.save_only_model,
            has_frozen_weights=not all(parameter.requires_grad for parameter in self.model.parameters()),
        )
        resume = Resume(resume_from_checkpoint, job, self.is_world_process_zero())
        resume.choose()
        self._resume = resume
        try:
            return super().train(resume.start.folder, *args, **kwargs)
        finally:
            self._resume = None
            resume.close()

    def _inner_training_loop(self, batch_size: int | None = None, **kwargs: Any) -> Any:
        try:
            result = self._train_from_an_intact_start(batch_size, kwargs)
            shardckpt.wait()
        finally:
            limit, self._hidden_limit = self._hidden_limit, None
            self.args.save_total_limit = limit or self.args.save_total_limit
        if limit and self.state.best_model_checkpoint and self.is_world_process_zero():
            output = Path(self._get_output_dir(trial=kwargs.get("trial")))
            self._saver.keep_only(self.state.best_model_checkpoint, output, self.state.global_step)
        return result

    def _train_from_an_intact_start(self, batch_size: int | None, kwargs: dict[str, Any]) -> Any:
        """After damage it enters the loop anew, as the Trainer itself does when it searches for a batch size."""
        resume, given = self._resume, (self.optimizer, self.lr_scheduler)
        if resume is None:
            return super()._inner_training_loop(batch_size, **kwargs)
        loads_weights_late = self.is_deepspeed_enabled or self.is_fsdp_enabled
        stock_load = transformers.trainer.deepspeed_load_checkpoint

        def load_engine(engine: Any, folder: str, **options: Any) -> None:
            resume.load(self._training_state()) if resume.is_ours(folder) else stock_load(engine, folder, **options)

        while True:
            while resume.damage:
                resume.choose()
                self.optimizer, self.lr_scheduler = given
                if self.is_deepspeed_enabled:
                    self.model_wrapped = self.model
                if not loads_weights_late:
                    self._load_from_checkpoint(resume.start.folder)
            resume.begin_anew(loads_weights_late)
            # DeepSpeed is loaded by a function, which no subclass can replace.
            with suppress(StartOver), patch.object(transformers.trainer, "deepspeed_load_checkpoint", load_engine):
                return super()._inner_training_loop(
                    batch_size, **{**kwargs, "resume_from_checkpoint": resume.start.folder}
                )

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self._saver.warn_if_bypassed(type(self).__name__)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with self._resume.forgiving(MODEL) if self._resume else nullcontext():
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        resume = self._resume
        if not (resume and resume.is_ours(checkpoint)):
            return super()._load_optimizer_and_scheduler(checkpoint)
        with resume.forgiving("optimizer"):
            super()._load_optimizer_and_scheduler(checkpoint)
        resume.load(self._training_state())  # whatever a subclass has not passed on
        if not self.args.auto_find_batch_size:  # which would load it again
            resume.close()
        self._saver.reuse_from = resume.checkpoint_elsewhere

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "train_runtime" in logs:  # training is over, and what follows relies on the last checkpoint
            shardckpt.wait()
            if self.args.save_total_limit == 1:  # or the Trainer would now delete pinned checkpoints too
                self._hidden_limit, self.args.save_total_limit = 1, None
        super().log(logs, *args, **kwargs)


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers.Trainer, with its checkpoints written by shardckpt."""


def _require_private_methods() -> None:
    for name, parameters in _PRIVATE_METHODS.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None or tuple(inspect.signature(method).parameters)[1 : len(parameters) + 1] != parameters:
            raise shardckpt.UnsupportedError(
                f"The Trainer of transformers {transformers.__version__} has no {name}({', '.join(parameters)}), which "
                f"shardckpt relies on. Install transformers {_TESTED_VERSION}, or upgrade shardckpt."
            )
