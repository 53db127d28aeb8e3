"""A Lightning CheckpointIO plugin. Each .ckpt is a folder: a run that keeps one checkpoint."""

import os
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO

import shardckpt
from shardckpt.api.runs import delete_run
from shardckpt.format.digests import digest
from shardckpt.state.frameworks import omegaconf
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, locate

__all__ = ["CheckpointIO"]

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_THEIR_CLASSES = ("hparams_type", "datamodule_hparams_type")


class CheckpointIO(TorchCheckpointIO):
    """`save_options` are those of `shardckpt.save`. Ordinary .ckpt files still load, so a run can switch midway."""

    def __init__(self, *, save_options: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._save_options = dict(save_options or {})
        if "fallback" in self._save_options:
            raise shardckpt.UsageError("Lightning finds checkpoints by their paths, so it cannot use fallback=.")
        self._previous: PathLike | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        tree = {
            key: _plain(value) if key in _HYPERPARAMETERS else value
            for key, value in checkpoint.items()
            if key not in _THEIR_CLASSES
        }
        step = checkpoint.get("global_step")
        options: dict[str, Any] = {
            "step": step if type(step) is int else None,
            "keep": 1,
            "reuse_from": self._previous,
            "alone": True,  # Lightning calls this on rank 0 only
            **self._save_options,
            **(storage_options or {}),
        }
        location = locate(path)
        if location.is_remote or (os.path.isdir(path) and not os.path.islink(path)):
            shardckpt.save(tree, path, **options)
        else:  # Lightning resumes from whatever has the name, so a new folder gets it only once it is whole
            staged = location.parent / f".saving-{digest(os.fsencode(location.name)).hex()}"
            shardckpt.save(tree, staged.path, **options)
            with explaining(f"move {staged} to {location}"):
                location.remove()
                location.storage.rename(staged.path, location.path)
                location.parent.sync()
        self._previous = path

    def load_checkpoint(self, path: PathLike, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if _is_folder(path):
            return shardckpt.read(path)
        return super().load_checkpoint(path, *args, **kwargs)

    def remove_checkpoint(self, path: PathLike) -> None:
        if path == self._previous:
            self._previous = None
        if _is_folder(path) and not os.path.islink(path):
            delete_run(path)
        else:
            super().remove_checkpoint(path)


def _is_folder(path: PathLike) -> bool:
    with explaining(f"look at {path}"):
        entry = locate(path).stat()
    return bool(entry and entry.is_folder)


def _plain(value: Any) -> Any:
    """Hydra's configs and Lightning's attribute dicts as the dicts that they stand for."""
    if omegaconf.is_config(value):
        return omegaconf.contents(value, enum_to_str=True)
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value
