"""The Trainer's private save and load methods, as they are with shardckpt."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

import shardckpt
from shardckpt.api.session import current_session
from shardckpt.format import names
from shardckpt.frameworks.huggingface.details import adapter_configs
from shardckpt.integrations.transformers.files import is_ours
from shardckpt.integrations.transformers.resume import Resume, StartOver
from shardckpt.integrations.transformers.saving import Save, Saver, metrics_of, state_as_json
from shardckpt.run.trainer.stock import STATE_KEY
from shardckpt.state.module_view import ModuleView
from shardckpt.state.target import MODEL, Target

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


class Hooks(transformers.Trainer):
    """It stands right above the stock Trainer, so a subclass's hooks run, and their calls of super() end here."""

    optimizer: Any
    lr_scheduler: Any
    _saver: Saver
    _saving: Save | None = None  # during _save_checkpoint
    _resume: Resume | None = None
    _has_loaded_weights = False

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
        save.make_folder(self.is_world_process_zero())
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
        save.commit(target, self.args.save_total_limit, (state.best_model_checkpoint, former_best), metrics_of(state))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self._is_saving_to(output_dir) or self._keeps_own_weights():
            return super().save_model(output_dir, _internal_call)
        if self._saving and self.args.should_save:
            self._saving.write_small_files(partial(self._save_without_weights, self._save))

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if not self._is_saving_to(output_dir):
            super()._save(output_dir, state_dict=state_dict)
        elif self._saving and self.args.should_save:  # called by a subclass that has been given the real weights
            self._saving.write_small_files(partial(self._save_without_weights, super()._save))

    def _keeps_own_weights(self) -> bool:
        """Whether a subclass both writes and reads weights in its own way, and so has to be given the real ones."""
        subclasses = [kind for kind in type(self).__mro__ if issubclass(kind, transformers.Trainer)]
        own = {name for kind in subclasses if kind not in (Hooks, transformers.Trainer) for name in vars(kind)}
        return "_save" in own and not own.isdisjoint(("_load_from_checkpoint", "_load_best_model"))

    def _save_without_weights(self, save: Callable[..., None], folder: str) -> None:
        model = self.model
        if adapter_configs(model):  # PEFT looks up the names of its modules
            save(
                folder,
                state_dict={
                    key: torch.empty(0) for key in ModuleView(model, current_session().frameworks).keys.values()
                },
            )
        elif getattr(self, "is_distributed_loading_by_transformers", False) or getattr(model, "_tp_size", None):
            # The save_pretrained of a model that transformers has split would wait for the other ranks.
            with patch.object(model, "save_pretrained", lambda place, **_: model.config.save_pretrained(place)):
                save(folder, state_dict={})
        else:
            save(folder, state_dict={})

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
        elif is_ours(resume_from_checkpoint):
            self._load_weights(resume_from_checkpoint)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._resume and self._resume.is_ours(checkpoint):
            self._resume.load(self._training_state())
        elif checkpoint and is_ours(checkpoint):  # a subclass has passed another folder down
            shardckpt.load(self._training_state(), checkpoint)
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._resume and self._resume.is_ours(checkpoint) and not self._resume.start.is_converted:
            self._resume.load_generators()
        elif checkpoint and is_ours(checkpoint):
            shardckpt.resume({STATE_KEY: None}, checkpoint)
        else:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if is_ours(best):
            self._load_weights(best)
        else:
            super()._load_best_model()

    def _load_weights(self, folder: str) -> None:
        model = self._training_state()["model"]
        shardckpt.load(model, folder, skip=set(Target(model, current_session().frameworks).keys) - {MODEL})
        self._has_loaded_weights = True


def hooks_of(subclass: type) -> list[str]:
    """Those of its own methods that `Hooks` has too."""
    return [name for name in vars(subclass) if name in vars(Hooks) and name in (*_PRIVATE_METHODS, "save_model")]


def require_private_methods() -> None:
    for name, parameters in _PRIVATE_METHODS.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None or tuple(inspect.signature(method).parameters)[1 : len(parameters) + 1] != parameters:
            raise shardckpt.UnsupportedError(
                f"The Trainer of transformers {transformers.__version__} has no {name}({', '.join(parameters)}), which "
                f"shardckpt relies on. Install transformers {_TESTED_VERSION}, or upgrade shardckpt."
            )
