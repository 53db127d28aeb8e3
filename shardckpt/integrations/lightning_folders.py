"""What Lightning's plugin and strategies share. Each .ckpt is a folder: a run that keeps one checkpoint."""

import os
from collections.abc import Mapping
from typing import Any

from shardckpt.arguments import checked_save_options
from shardckpt.errors import UsageError
from shardckpt.format.digests import digest
from shardckpt.format.trees import lookup, replaced
from shardckpt.format.values import Path
from shardckpt.frameworks import omegaconf
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, locate
from shardckpt.storage.urls import with_options

_THEIR_CLASSES = {"hyper_parameters": "hparams_type", "datamodule_hyper_parameters": "datamodule_hparams_type"}
_CONFIGS = "omegaconf_paths"


class Saves:
    """The options of one trainer's saves. Each links what is unchanged from the one before."""

    def __init__(self, save_options: Mapping[str, Any] | None) -> None:
        self._options = checked_save_options(save_options)
        if "fallback" in self._options:
            raise UsageError("Lightning finds checkpoints by their paths, so it cannot use fallback=.")
        self.previous: PathLike | None = None

    def options_for(self, checkpoint: Mapping[str, Any], storage_options: Any) -> dict[str, Any]:
        step = checkpoint.get("global_step")
        usual = {"step": step if type(step) is int else None, "keep": 1, "reuse_from": self.previous}
        return {**usual, **self._options, **(storage_options or {})}

    def with_options(self, path: PathLike) -> PathLike:
        """For the calls beside the saves."""
        return with_options(path, self._options.get("storage_options"))

    def forget(self, path: PathLike) -> None:
        if path == self.previous:
            self.previous = None


def staging_for(path: PathLike) -> str | None:
    """Lightning resumes from whatever has the name, so a new folder is written here, and gets it once it is whole."""
    location = locate(path)
    if location.is_remote or (os.path.isdir(path) and not os.path.islink(path)):
        return None
    return (location.parent / f".saving-{digest(os.fsencode(location.name)).hex()}").path


def move_into_place(staged: str, path: PathLike) -> None:
    location = locate(path)
    with explaining(f"move {staged} to {location}"):
        location.remove()
        location.storage.rename(staged, location.path)
        location.parent.sync()


def is_folder(path: PathLike) -> bool:
    location = locate(path)
    with explaining(f"look at {location}"):
        entry = location.stat()
    return bool(entry and entry.is_folder)


def with_plain_hyperparameters(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Hydra's configs and Lightning's attribute dicts as the dicts that they stand for. It notes where configs were."""
    configs: list[Path] = []

    def plain(value: Any, path: Path) -> Any:
        if omegaconf.is_config(value):
            configs.append(path)
            return omegaconf.contents(value, enum_to_str=True)
        return {key: plain(item, (*path, key)) for key, item in value.items()} if isinstance(value, Mapping) else value

    kept = {key: value for key, value in checkpoint.items() if key not in _THEIR_CLASSES.values()}
    kept |= {key: plain(kept[key], (key,)) for key in _THEIR_CLASSES if key in kept}
    return {**kept, _CONFIGS: configs} if configs else kept


def with_configs_restored(checkpoint: dict[str, Any]) -> dict[str, Any]:
    for path in checkpoint.pop(_CONFIGS, ()):
        checkpoint = replaced(checkpoint, {path: omegaconf.config_of(lookup(checkpoint, path))})
        if len(path) == 1:
            checkpoint[_THEIR_CLASSES[path[0]]] = type(checkpoint[path[0]])
    return checkpoint
