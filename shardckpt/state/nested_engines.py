"""DeepSpeed engines and their modules where a target shows them only through a state_dict(), which leaves much out."""

from typing import Any

import torch
from torch import nn

from shardckpt.errors import UnsupportedError
from shardckpt.format.values import Path
from shardckpt.state.frameworks import questions
from shardckpt.text import log, shown, some_of

REMEDY = "Put the engine itself in the target, with only dicts and lists around it"


def check_module(module: nn.Module, path: Path) -> None:
    """For a module that is about to be saved by its state_dict()."""
    if any(p.requires_grad and questions.is_placeholder(p) and not p.numel() for p in module.parameters()):
        raise UnsupportedError(f"{shown(path)} is split by ZeRO-3, so its state_dict() has no weights. {REMEDY}.")
    if questions.is_bundle(module):
        log.warning("%s: only the engine's weights are saved, without its optimizer. %s.", shown(path), REMEDY)


def check_weights(state_dict: dict[Any, Any], path: Path) -> None:
    """Once it is in a state_dict(), a parameter of ZeRO-3 is an empty tensor like any other."""
    empty = (name for name, value in state_dict.items() if type(value) is torch.Tensor and value.shape == (0,))
    if weights := [shown((*path, name)) for name in empty if str(name).rpartition(".")[2] == "weight"]:
        log.warning("%s: saved empty, as a state_dict() has them under ZeRO-3. %s.", some_of(weights, 3), REMEDY)
