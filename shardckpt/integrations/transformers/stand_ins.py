"""Runs the stock `_save` without the weights, and learns from it which files they would have gone to."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file

from shardckpt.api.session import current_session
from shardckpt.conversion.writers.huggingface import weight_files
from shardckpt.conversion.writers.output import Files
from shardckpt.conversion.writers.safetensors import safetensors_file
from shardckpt.frameworks.huggingface import pretrained_v4, pretrained_v5
from shardckpt.frameworks.huggingface.details import adapter_configs
from shardckpt.run.trainer.stock import is_tensor_file
from shardckpt.shards.joint import Weights
from shardckpt.state.module_view import ModuleView

Layout = Callable[[Weights], Files]  # the stock Trainer's files, from the weights by their plain names
StockSave = Callable[..., None]
_TOKEN = torch.arange(6).reshape(2, 3)  # any slicing, transposing or arithmetic shows in it


class NotAtHand:
    """In the place of a state dict that the stock Trainer would have gathered. Any use of it raises."""

    def __getattr__(self, _: object = None) -> NoReturn:
        raise LookupError("The weights are split over the ranks.")

    __iter__ = __len__ = __getitem__ = __contains__ = __getattr__


def is_split_by_transformers(trainer: Any) -> bool:
    """The save_pretrained of such a model waits for the other ranks."""
    is_loaded_split = getattr(trainer, "is_distributed_loading_by_transformers", False)
    return bool(is_loaded_split or getattr(trainer.model, "_tp_size", None))


def save_without_weights(trainer: Any, save: StockSave, folder: Path) -> Layout | None:
    """None where only the library can write this model's weights, since it does more than to name them."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    is_pretrained = isinstance(model, transformers.PreTrainedModel)
    is_renamed_only = not is_pretrained or adapter_configs(model)
    keys = ModuleView(trainer.model, current_session().frameworks).keys if is_renamed_only else {}
    tokens = {key: _TOKEN + number * _TOKEN.numel() for number, key in enumerate(keys.values())}
    only_the_config = patch.object(model, "save_pretrained", lambda place, **_: _save_configs(model, place))

    before = set(folder.rglob("*"))
    with only_the_config if is_pretrained and is_split_by_transformers(trainer) else nullcontext():
        save(str(folder), state_dict=tokens)
    dummies = [file for file in folder.rglob("*") if file not in before and is_tensor_file(file.name)]
    try:
        if any(file.suffix != ".safetensors" for file in dummies):
            return None
        if is_renamed_only:
            return _layout_of({file.relative_to(folder).as_posix(): load_file(file) for file in dummies}, list(keys))
        return partial(_pretrained_files, model) if _saves_as_usual(model) else None
    finally:
        for file in dummies:
            file.unlink()


def _saves_as_usual(model: transformers.PreTrainedModel) -> bool:
    is_inherited = type(model).save_pretrained is transformers.PreTrainedModel.save_pretrained
    return is_inherited and not getattr(model, "hf_quantizer", None)


def _save_configs(model: Any, folder: str) -> None:
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _layout_of(files: dict[str, dict[str, torch.Tensor]], names: list[str]) -> Layout | None:
    origins: dict[str, dict[str, str]] = {file: {} for file in files}
    for file, tokens in files.items():
        for name_in_file, token in tokens.items():
            if (token.dtype, token.shape) != (_TOKEN.dtype, _TOKEN.shape):
                return None
            number = int(token[0, 0]) // _TOKEN.numel()
            if number not in range(len(names)) or not token.equal(_TOKEN + number * _TOKEN.numel()):
                return None
            origins[file][name_in_file] = names[number]
    return partial(_renamed_files, origins) if files else None


def _renamed_files(origins: dict[str, dict[str, str]], weights: Weights) -> Files:
    """What `trainable_only` has left out is the base's own, such as an embedding that PEFT adds to an adapter."""
    return {
        file: safetensors_file({new: weights[old] for new, old in names.items() if old in weights})
        for file, names in origins.items()
    }


def _pretrained_files(model: Any, weights: Weights) -> Files:
    """Each version has its own limit for a file."""
    if transformers.__version__.startswith("4."):
        return weight_files(pretrained_v4.to_files(model, weights, None), 5 * 10**9)
    return weight_files(pretrained_v5.as_saved(model, weights), 50 * 10**9)
