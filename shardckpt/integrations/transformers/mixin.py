"""The part of our Trainer that comes before a subclass: it chooses the checkpoint, and sees the resume through."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import transformers

import shardckpt
from shardckpt.integrations.transformers.choice import Job
from shardckpt.integrations.transformers.files import is_ours, own_weight_files
from shardckpt.integrations.transformers.hooks import WEIGHT_LOADERS, Hooks, hooks_of, require_private_methods
from shardckpt.integrations.transformers.resume import Resume, StartOver
from shardckpt.integrations.transformers.saving import Saver
from shardckpt.run import beside
from shardckpt.run.listing import Run
from shardckpt.run.selectors import one_checkpoint
from shardckpt.state.target import MODEL
from shardckpt.storage.location import locate
from shardckpt.text import log

if TYPE_CHECKING:
    _Base = Hooks
else:
    _Base = object


class TrainerMixin(_Base):
    """Put it before any Trainer subclass: `class Mine(TrainerMixin, Seq2SeqTrainer): pass`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not issubclass(cls, transformers.Trainer):
            return
        if not issubclass(cls, Hooks):
            bases = tuple(Hooks if base is transformers.Trainer else base for base in cls.__bases__)
            cls.__bases__ = bases if Hooks in bases else (*bases, Hooks)
        beneath = takewhile(lambda kind: kind is not transformers.Trainer, cls.__mro__[cls.__mro__.index(Hooks) + 1 :])
        for kind in beneath:
            if issubclass(kind, transformers.Trainer) and (hidden := hooks_of(kind)):
                raise shardckpt.UsageError(
                    f"The {hidden[0]} of {kind.__name__} would never run. Put TrainerMixin before it, in place of "
                    "Trainer."
                )

    def __init__(
        self,
        *args: Any,
        async_save: bool = False,
        export: bool = True,
        save_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        require_private_methods()
        self._saver = Saver(async_save, export, save_options)
        self._hidden_limit: int | None = None
        for given in (*args, *kwargs.values()):
            _refuse_a_url(given.output_dir if isinstance(given, transformers.TrainingArguments) else None)
        super().__init__(*args, **kwargs)
        self.callback_handler.on_save = partial(self._on_save, self.callback_handler.on_save)
        self._pushes = self.args.push_to_hub and self.args.hub_strategy != "end"
        if self._pushes and not export:
            raise shardckpt.UsageError(
                "Pushing checkpoints needs their weights. Leave out export=False, or set hub_strategy='end'."
            )
        if self._pushes:
            self.callback_handler.on_step_end = partial(self._on_step_end, self.callback_handler.on_step_end)
        if getattr(self.args, "enable_jit_checkpoint", False) and self.args.world_size > 1:
            log.warning(
                "enable_jit_checkpoint lets ranks save at different steps, which fails. Use shardckpt.Preemption."
            )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        _refuse_a_url(self.args.output_dir)
        try:
            folder = self._begin_resume(resume_from_checkpoint) if resume_from_checkpoint else resume_from_checkpoint
            return super().train(folder, *args, **kwargs)
        finally:
            self._end_resume()

    def _begin_resume(self, wanted: Any) -> str:
        job = Job(
            locate(self.args.output_dir),
            self._saver.fallback,
            zero_ranks=self.args.world_size if self.is_deepspeed_enabled else None,
            needs_optimizer=not self.args.save_only_model,
            has_frozen_weights=not all(parameter.requires_grad for parameter in self.model.parameters()),
            reads_exports=self._has_own("_load_from_checkpoint"),
        )
        resume = Resume(wanted, job, self.is_world_process_zero())
        resume.choose()
        self._resume = resume
        return resume.start.folder

    def _end_resume(self) -> None:
        if resume := self._resume:
            self._resume = None
            resume.close()

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        def loop(folder: str | None) -> Any:
            return super(TrainerMixin, self)._inner_training_loop(
                batch_size,
                args=args,
                resume_from_checkpoint=folder,
                trial=trial,
                ignore_keys_for_eval=ignore_keys_for_eval,
            )

        if not (self._resume and self._resume.has_offered(resume_from_checkpoint)):  # a subclass has chosen by itself
            self._end_resume()
            if resume_from_checkpoint:
                self._begin_resume(resume_from_checkpoint)
        try:
            result = self._loop_from_an_intact_start(loop, self._resume) if self._resume else loop(None)
            shardckpt.wait()
        finally:
            limit, self._hidden_limit = self._hidden_limit, None
            self.args.save_total_limit = limit or self.args.save_total_limit
        if limit and self.state.best_model_checkpoint and self.is_world_process_zero():
            output = Path(self._get_output_dir(trial=trial))
            self._saver.keep_only(self.state.best_model_checkpoint, output, self.state.global_step)
        return result

    def _loop_from_an_intact_start(self, loop: Callable[[str], Any], resume: Resume) -> Any:
        """After damage it enters the loop anew, as the Trainer itself does when it searches for a batch size."""
        given = self.optimizer, self.lr_scheduler
        loads_weights_late = self.is_deepspeed_enabled or self.is_fsdp_enabled
        stock_load = transformers.trainer.deepspeed_load_checkpoint

        def load_engine(engine: Any, folder: str, **options: Any) -> None:
            if resume.is_ours(folder):
                resume.load(self._training_state())
            else:
                stock_load(engine, folder, **options)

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
                return loop(resume.start.folder)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self._saver.warn_if_bypassed(type(self).__name__)

    def _on_save(self, tell_callbacks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only here is every subclass's _save_checkpoint over."""
        save, self._saver.last = self._saver.last, None
        if save is None:
            return tell_callbacks(*args, **kwargs)
        self.accelerator.wait_for_everyone()  # each rank may have files of its own
        with save.around_callbacks():
            control = tell_callbacks(*args, **kwargs)
        self._saver.unpushed = save if self._pushes else None
        self._push_if_whole()
        return control

    def _on_step_end(self, tell_callbacks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._push_if_whole()
        return tell_callbacks(*args, **kwargs)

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

    def _load_best_model(self) -> None:
        shardckpt.wait()
        self.state.best_model_checkpoint = best = str(self._saver.holder_of(self.state.best_model_checkpoint))
        if not is_ours(best):
            return super()._load_best_model()
        folder, has_own_files = one_checkpoint(Run(locate(best)), None), own_weight_files(best)
        reads_the_export = beside.export_of(folder) and self._has_own(*WEIGHT_LOADERS)
        if has_own_files or reads_the_export:
            beside.require_intact(folder)
        if has_own_files:
            return super()._load_best_model()

        self._has_loaded_weights = False
        try:
            super()._load_best_model()
        except (OSError, ValueError) as error:
            if isinstance(error, shardckpt.ShardckptError) or self._has_loaded_weights:
                raise
            reads_the_export = False
        if not (self._has_loaded_weights or reads_the_export):
            name = type(self).__name__
            log.warning("The _load_best_model of %s finds no weights of its own, so shardckpt loads %s.", name, best)
            self._load_weights(best)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "train_runtime" in logs:  # training is over, and what follows relies on the last checkpoint
            shardckpt.wait()
            self._push_if_whole()
            if self.args.save_total_limit == 1:  # or the Trainer would now delete pinned checkpoints too
                self._hidden_limit, self.args.save_total_limit = 1, None
        super().log(logs, *args, **kwargs)


def _refuse_a_url(output_dir: object) -> None:
    if "://" in str(output_dir):
        raise shardckpt.UsageError(
            "output_dir is a URL, which the Trainer would take for the name of a local folder. Give it a folder, which "
            "may be a mounted bucket, and upload with shardckpt.copy."
        )


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers.Trainer, with its checkpoints written by shardckpt."""
