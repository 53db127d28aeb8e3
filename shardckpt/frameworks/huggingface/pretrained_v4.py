"""Asks transformers 4 how it renames weights between memory and files. It fuses none."""

import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from shardckpt.shards.joint import Weights


def pattern_for(modules: list[str]) -> re.Pattern[str]:
    return re.compile(rf"(^|\.)({'|'.join(modules)})($|\.)")


def from_files(model: Any, expected: dict[str, torch.Tensor], weights: Weights) -> tuple[Weights, list[str]]:
    renamed = model._get_key_renaming_mapping(list(weights), model._checkpoint_conversion_mapping or None)
    prefix, result = f"{model.base_model_prefix}.", {}
    for name, leaf in weights.items():
        new = renamed[name]
        choices = (new, name, prefix + new, new.removeprefix(prefix))
        result[next((each for each in choices if each in expected and each not in result), name)] = leaf
    return result, []


def to_files(model: Any, weights: Weights, conversions: list[str] | None) -> Weights:
    """Its renaming is inside save_pretrained. So that is given a number in place of each tensor."""
    leaves = list(weights.values())
    tokens = {id(leaf): torch.tensor([at], device="cpu") for at, leaf in enumerate(leaves)}
    try:
        numbers = _saved(model, {name: tokens[id(leaf)] for name, leaf in weights.items()})
    except RuntimeError:  # ties that the model does not declare are written as copies
        numbers = _saved(model, {name: tokens[id(leaf)].clone() for name, leaf in weights.items()})
    return {name: leaves[at] for name, at in sorted(numbers.items(), key=lambda item: item[1])}


def _saved(model: Any, tokens: dict[str, torch.Tensor]) -> dict[str, int]:
    from safetensors.torch import load

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, state_dict=tokens)
        return {name: int(token) for name, token in load(Path(folder, "model.safetensors").read_bytes()).items()}
