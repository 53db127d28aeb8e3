"""The Trainer's private save and load methods, as they are with shardckpt."""

import copy
import inspect
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers

import shardckpt
from shardckpt.api.session import current_session
from shardckpt.format import names
from shardckpt.integrations.transformers import hub
from shardckpt.integrations.transformers.files import is_ours
from shardckpt.integrations.transformers.resume import Resume, StartOver
from shardckpt.integrations.transformers.saving import Save, Saver, state_as_json
from shardckpt.integrations.transformers.stand_ins import NotAtHand, is_split_by_transformers, save_without_weights
from shardckpt.run.trainer.stock import STATE_KEY, evaluation_at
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
    "_push_from_checkpoint": ("checkpoint_folder",),
}
WEIGHT_LOADERS = ("_load_from_checkpoint", "_load_best_model")


class Hooks(transformers.Trainer):
    """It stands right above the stock Trainer, so a subclass's hooks run, and their calls of super() end here."""

    optimizer: Any
    lr_scheduler: Any
    _saver: Saver
    _saving: Save | None = None  # during _save_checkpoint
    _staging: tuple[Save, Path] | None = None  # while `_save` writes its small files
    _pushing: Path | None = None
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
        self._push_if_whole()
        output, state = Path(self._get_output_dir(trial=trial)), self.state
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        self._saving = save = Save(self._saver, output, state.global_step, state.epoch, not self.args.save_only_model)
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
        metrics = evaluation_at(state.global_step, state.log_history)
        save.commit(target, self.args.save_total_limit, (state.best_model_checkpoint, former_best), metrics)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not (self._saving and self._is_saving_to(output_dir)):
            super().save_model(output_dir, _internal_call)
        elif self._needs_gathered_weights():
            with patch.object(self, "_saving", None):
                super().save_model(output_dir, _internal_call)
        elif self.args.should_save:
            self._saving.write_small_files(partial(self._write_small_files, self._saving, None))

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self._saving and self._is_saving_to(output_dir):  # called by a subclass's own save_model
            if self.args.should_save:
                self._saving.write_small_files(partial(self._write_small_files, self._saving, [state_dict]))
            return
        save, staging = self._staging or (None, None)
        is_whole_model = state_dict is None or isinstance(state_dict, NotAtHand)
        if save and is_whole_model and Path(str(output_dir)) == staging:
            layout = save_without_weights(self, super()._save, staging)
            save.layout = layout if self._saver.exports else None
            if layout or not self._saver.exports or is_split_by_transformers(self):
                return
        # save_pretrained empties the dict, which a subclass may go on to use.
        super()._save(output_dir, state_dict=copy.copy(state_dict) if save and not is_whole_model else state_dict)

    def _write_small_files(
        self, save: Save, given: list[Any] | None, checkpoint: Path | str | None, staging: Path
    ) -> None:
        """`given` has the state dict, where a subclass has already had its turn."""
        state_dict = given[0] if given else None
        if state_dict is None and self._is_split():
            state_dict = shardckpt.read(checkpoint, keys=[MODEL], rank=0)[MODEL] if checkpoint else NotAtHand()
        elif state_dict is None and checkpoint:
            state_dict = self.model.state_dict()
        with patch.object(self, "_staging", (save, staging)):
            (Hooks if given else type(self))._save(self, str(staging), state_dict=state_dict)

    def _is_split(self) -> bool:
        """Whether the stock Trainer would gather a state dict for `_save`."""
        return self.is_deepspeed_enabled or self.is_fsdp_enabled or is_split_by_transformers(self)

    def _needs_gathered_weights(self) -> bool:
        """A subclass that resumes from its own weights needs them before the commit. Others get them after it."""
        is_before_the_commit = self._has_own(*WEIGHT_LOADERS) or is_split_by_transformers(self)
        return self._is_split() and self._has_own("_save") and is_before_the_commit

    def _has_own(self, *methods: str) -> bool:
        """Whether a subclass overrides one of them."""
        subclasses = [kind for kind in type(self).__mro__ if issubclass(kind, transformers.Trainer)]
        own = {name for kind in subclasses if kind not in (Hooks, transformers.Trainer) for name in vars(kind)}
        return not own.isdisjoint(methods)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        folder = self._pushing or Path(checkpoint_folder)
        earlier = list(self.push_in_progress.jobs) if self.push_in_progress else []
        super()._push_from_checkpoint(str(folder))
        jobs = self.push_in_progress.jobs if self.push_in_progress else []
        if self._pushing and self.args.hub_strategy == "checkpoint" and jobs and jobs[-1] not in earlier:
            jobs.append(hub.delete_older_after(jobs[-1], folder, self.hub_model_id, self.args))

    def _push_if_whole(self) -> None:
        """On the training thread, since a push uses the Trainer's objects."""
        if (save := self._saver.unpushed) and (folder := save.whole_folder):
            self._saver.unpushed = None
            with hub.files_alone(folder) as view, patch.object(self, "_pushing", folder):
                with patch.multiple(self.state, global_step=save.step, epoch=save.epoch):  # for the commit's message
                    self._push_from_checkpoint(str(view))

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
