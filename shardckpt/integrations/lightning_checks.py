"""Raises where Lightning looks for a checkpoint file, finds our folder, and would go on without a word."""

import inspect
from typing import Any

from shardckpt.errors import UsageError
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
