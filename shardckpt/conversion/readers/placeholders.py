"""Recognises the empty tensors that a model leaves when it is saved under ZeRO-3 without being gathered."""

from typing import Any

from shardckpt.errors import DamagedError
from shardckpt.format.trees import leaves
from shardckpt.storage.location import Location
from shardckpt.text import some_of

REBUILD_FROM_ZERO = (
    "This happens when a model is saved under ZeRO-3 without gathering it. The values are in the DeepSpeed files "
    "(global_step*) of the same checkpoint: run `shardckpt convert` on the folder that holds them, with `--to peft` "
    "for an adapter or `--to hf` for a model."
)


def refuse_placeholders(tree: Any, file: Location) -> None:
    empty = [
        path[-1]
        for path, leaf in leaves(tree)
        if getattr(leaf, "shape", None) == (0,) and path and str(path[-1]).endswith((".weight", ".bias"))
    ]
    if empty:
        raise DamagedError(f"{file} holds empty placeholders in place of {some_of(empty, 3)}. {REBUILD_FROM_ZERO}")
