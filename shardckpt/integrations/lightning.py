"""A Lightning CheckpointIO plugin. Each .ckpt is a folder: a run that keeps one checkpoint."""

import os
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO

import shardckpt
from shardckpt.api.runs import delete_run
from shardckpt.integrations.lightning_checks import refuse_uploads
from shardckpt.integrations.lightning_folders import (
    Saves,
    is_folder,
    move_into_place,
    staging_for,
    with_plain_hyperparameters,
)
from shardckpt.integrations.lightning_loading import read_checkpoint, teach_lightning
from shardckpt.storage.location import PathLike

__all__ = ["CheckpointIO"]

teach_lightning()


class CheckpointIO(TorchCheckpointIO):
    """`save_options` are those of `shardckpt.save`. Ordinary .ckpt files still load, so a run can switch midway."""

    def __init__(self, *, save_options: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._saves = Saves(save_options)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        # Lightning calls this on rank 0 only.
        options: dict[str, Any] = {"alone": True, **self._saves.options_for(checkpoint, storage_options)}
        staged = staging_for(path)
        shardckpt.save(with_plain_hyperparameters(checkpoint), staged or path, **options)
        if staged:
            move_into_place(staged, path)
        if self._saves.previous is None:
            refuse_uploads()  # after the save, so that the training so far is not lost
        self._saves.previous = path

    def load_checkpoint(self, path: PathLike, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if is_folder(folder := self._saves.with_options(path)):
            return read_checkpoint(folder)
        return super().load_checkpoint(path, *args, **kwargs)

    def remove_checkpoint(self, path: PathLike) -> None:
        self._saves.forget(path)
        if is_folder(folder := self._saves.with_options(path)) and not os.path.islink(path):
            delete_run(folder)
        else:
            super().remove_checkpoint(path)
