"""Lightning's strategies that bypass a CheckpointIO plugin, with shardckpt as their storage."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from lightning.fabric.strategies.fsdp import _get_sharded_state_dict_context
from lightning.pytorch import strategies
from lightning.pytorch.trainer.states import TrainerFn
from torch.distributed.checkpoint import state_dict as state_dicts
from torch.distributed.checkpoint.optimizer import load_sharded_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel

import shardckpt
from shardckpt.api.runs import delete_run
from shardckpt.integrations import lightning_folders
from shardckpt.integrations.dcp import Reader
from shardckpt.integrations.dcp.reader import holds_a_run
from shardckpt.integrations.dcp.whole_values import WithWholeValues, load_whole_values
from shardckpt.integrations.dcp.writer import FrameworkWriter
from shardckpt.integrations.lightning_loading import read_checkpoint, teach_lightning
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, locate

__all__ = ["DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy"]

_MODEL, _OPTIMIZERS = "state_dict", "optimizer_states"
_STOCK_MARKS = ("meta.pt", "latest")  # of a sharded checkpoint, and of DeepSpeed's
_STOCK_FILES = (*_STOCK_MARKS, ".metadata", "*.distcp", "zero_to_*.py")
_STOCK_TAG = "checkpoint"  # the folder that Lightning has DeepSpeed write
_TRAINER = "lightning"  # beside DeepSpeed's entries

teach_lightning()


def _is_lightnings_own(path: PathLike) -> bool:
    return any(os.path.isfile(os.path.join(path, name)) for name in _STOCK_MARKS)


def _is_ours(path: PathLike) -> bool:
    """Where a folder has both kinds, Lightning's own is the last that was finished: ours removes it."""
    return holds_a_run(path) and not _is_lightnings_own(path)


def _remove_lightnings_own(folder: Path) -> None:
    """Its marks go first, so that it is never loaded in part. What the user has put beside it stays."""
    with explaining(f"remove Lightning's own checkpoint from {folder}"):
        for file in [file for pattern in _STOCK_FILES for file in folder.glob(pattern)]:
            file.unlink()
        locate(folder).sync()
        if (tag := folder / _STOCK_TAG).is_dir() and not tag.is_symlink():
            shutil.rmtree(tag)


class _Storing(strategies.Strategy):
    """Lightning's own checkpoints still load, so a run can switch midway."""

    _is_sharded = True

    def __init__(self, *args: Any, save_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._saves = lightning_folders.Saves(save_options)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        if not self._is_sharded:
            return super().save_checkpoint(checkpoint, filepath, storage_options)
        path, staged = self.broadcast((filepath, self.is_global_zero and lightning_folders.staging_for(filepath)))
        # The rest is the first rank's, as in Lightning's own checkpoints, so that it loads on any number of ranks.
        rest = {key: value for key, value in checkpoint.items() if key not in (_MODEL, _OPTIMIZERS)}
        options = self._saves.options_for(checkpoint, storage_options)
        self._write(checkpoint, rest if self.is_global_zero else {}, staged or path, options)
        if staged and self.is_global_zero:
            lightning_folders.move_into_place(staged, path)
        elif self.is_global_zero and _is_lightnings_own(path):
            _remove_lightnings_own(Path(path))
        self.barrier()
        self._saves.previous = path

    def load_checkpoint(self, checkpoint_path: PathLike, *args: Any, **kwargs: Any) -> dict[str, Any]:
        is_ours = self.is_global_zero and _is_ours(self._saves.with_options(checkpoint_path))
        path, is_ours = self.broadcast((checkpoint_path, is_ours))
        if is_ours:
            return self._read(self._saves.with_options(path), *args, **kwargs)
        return super().load_checkpoint(path, *args, **kwargs)

    def remove_checkpoint(self, filepath: PathLike) -> None:
        self._saves.forget(filepath)
        folder = self._saves.with_options(filepath)
        if self.is_global_zero and not os.path.islink(filepath) and _is_ours(folder):
            delete_run(folder)
        super().remove_checkpoint(filepath)

    @property
    def _is_fitting(self) -> bool:
        return self.lightning_module.trainer.state.fn == TrainerFn.FITTING

    def _write(self, checkpoint: dict[str, Any], rest: dict[str, Any], path: PathLike, options: dict[str, Any]) -> None:
        optimizers = {f"optimizer_{at}": state for at, state in enumerate(checkpoint.get(_OPTIMIZERS, ()))}
        state = {_MODEL: checkpoint[_MODEL], **optimizers}
        dcp.save(state, storage_writer=FrameworkWriter(path, **options), planner=WithWholeValues(rest))

    def _read(self, path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        reader = Reader(path)
        self._restore(reader)
        return load_whole_values(reader, weights_only)

    def _restore(self, reader: Reader) -> None:
        raise NotImplementedError


class FSDPStrategy(_Storing, strategies.FSDPStrategy):
    """`save_options` are those of `shardckpt.save`. With state_dict_type="full", it saves as Lightning's does."""

    def __init__(self, *args: Any, state_dict_type: str = "sharded", **kwargs: Any) -> None:
        super().__init__(*args, state_dict_type=state_dict_type, **kwargs)
        self._is_sharded = state_dict_type == "sharded"

    def _restore(self, reader: Reader) -> None:
        with _get_sharded_state_dict_context(self.model):
            dcp.load(state := {_MODEL: self.model.state_dict()}, storage_reader=reader)
            self.model.load_state_dict(state[_MODEL], strict=self.lightning_module.strict_loading)
            for at, optimizer in enumerate(self.optimizers if self._is_fitting else ()):
                saved = load_sharded_optimizer_state_dict(state[_MODEL], key := f"optimizer_{at}", reader)[key]
                flat = FullyShardedDataParallel.optim_state_dict_to_load(self.model, optimizer, saved)
                optimizer.load_state_dict(flat)


class ModelParallelStrategy(_Storing, strategies.ModelParallelStrategy):
    """`save_options` are those of `shardckpt.save`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_sharded = self._save_distributed_checkpoint

    def _restore(self, reader: Reader) -> None:
        dcp.load(state := {_MODEL: state_dicts.get_model_state_dict(self.model)}, storage_reader=reader)
        strictly = state_dicts.StateDictOptions(strict=self.lightning_module.strict_loading)
        state_dicts.set_model_state_dict(self.model, state[_MODEL], options=strictly)
        for at, optimizer in enumerate(self.optimizers if self._is_fitting else ()):
            saved = {(key := f"optimizer_{at}"): state_dicts.get_optimizer_state_dict(self.model, optimizer)}
            dcp.load(saved, storage_reader=reader)
            state_dicts.set_optimizer_state_dict(self.model, optimizer, saved[key])


class DeepSpeedStrategy(_Storing, strategies.DeepSpeedStrategy):
    """`save_options` are those of `shardckpt.save`, which takes the engine as it is."""

    def _write(self, checkpoint: dict[str, Any], rest: dict[str, Any], path: PathLike, options: dict[str, Any]) -> None:
        target = {"model": self.deepspeed_engine}
        if rest:
            target[_TRAINER] = lightning_folders.with_plain_hyperparameters(rest)
        options = {"trainable_only": getattr(self, "exclude_frozen_parameters", False), **options}
        shardckpt.save(target, path, **options)

    def _read(self, path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        strict = self.lightning_module.strict_loading
        loaded = shardckpt.load(self.deepspeed_engine, path, strict=strict, check_first=not self._is_fitting)
        rest = read_checkpoint(self._saves.with_options(loaded.path), [_TRAINER])
        return lightning_folders.with_configs_restored(rest[_TRAINER])
