"""Raises where Lightning looks for a checkpoint file, finds our folder, and would go on without a word."""

import inspect
from collections.abc import Mapping
from typing import Any

from shardckpt.errors import MismatchError, UsageError
from shardckpt.integrations.lightning_folders import with_plain_hyperparameters
from shardckpt.state.pytorch import is_instance
from shardckpt.text import some_of

_UPLOAD_SWITCHES = ("_log_model", "_log_model_checkpoints")  # of the loggers for W&B and MLflow, and for Neptune


def _caller(module: str, name: str) -> Any:
    """The object of that class whose method has led here, or None. Lightning tells a plugin nothing of its trainer."""
    frame = inspect.currentframe()
    while frame and not is_instance(frame.f_locals.get("self"), module, name):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def refuse_uploads() -> None:
    loggers = getattr(_caller("lightning.pytorch", "Trainer"), "loggers", ())
    if uploading := [type(each).__name__ for each in loggers if any(vars(each).get(name) for name in _UPLOAD_SWITCHES)]:
        raise UsageError(
            f"{some_of(uploading)} uploads only checkpoints that are files, so it would upload none of these. Turn "
            "log_model off. `shardckpt convert NAME.ckpt plain.ckpt` makes a file of one."
        )


def refuse_unused_hyperparameters(checkpoint: Mapping[str, Any], path: object) -> None:
    """From a file, LightningCLI would have built the model with the saved ones."""
    if (cli := _caller("lightning.pytorch.cli", "LightningCLI")) is None:
        return
    live = with_plain_hyperparameters({"hyper_parameters": cli.model.hparams})["hyper_parameters"]
    saved = checkpoint.get("hyper_parameters", {})
    changed = [
        f"{name}={value!r}"
        for name, value in saved.items()
        if name in live and not str(name).startswith("_") and repr(live[name]) != repr(value)
    ]
    if changed:
        raise MismatchError(
            f"{path} was saved with {some_of(changed)}, and the model has other values: LightningCLI takes "
            "hyperparameters only from a file. Pass the run's --config, or run `shardckpt convert NAME.ckpt "
            "plain.ckpt` and pass that."
        )
