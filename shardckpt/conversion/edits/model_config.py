"""Keeps the config of an exported model true to its weights."""

from collections.abc import Collection, Iterator
from typing import Any

from shardckpt.conversion.extras import files_named_by
from shardckpt.format.trees import leaves
from shardckpt.format.values import TensorLeaf
from shardckpt.frameworks.huggingface.weights import Fitted
from shardckpt.host.tensors import FLOATS
from shardckpt.shards.joint import Weights
from shardckpt.text import log, printable, some_of


def with_parts(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The config, and those of the models that its model is made of."""
    yield config
    for part in config.values():
        if isinstance(part, dict) and "model_type" in part:
            yield from with_parts(part)


def set_dtype(config: dict[str, Any], cast_to: str | None, typical: TensorLeaf | None) -> None:
    """from_pretrained casts to what the config says."""
    dtype = cast_to or (typical and typical.dtype)
    if dtype not in FLOATS or "_diffusers_version" in config:  # diffusers would pass it to the model's class
        return
    if "torch_dtype" not in config:
        config["dtype"] = dtype
    for part in with_parts(config) if cast_to else [config]:
        part.update((key, dtype) for key in ("dtype", "torch_dtype") if key in part)


def untie(config: dict[str, Any]) -> None:
    for part in with_parts(config):
        if part is config or "tie_word_embeddings" in part:
            part["tie_word_embeddings"] = False


def set_class(config: dict[str, Any], name: str) -> None:
    if named := config.get("architectures"):
        log.warning(
            "The weights are those of a %s, which the config now names in place of %s.", name, printable(str(named))
        )
    config["architectures"] = [name]


def warn_of_extras(fit: Fitted, kept: Weights, config: dict[str, Any]) -> None:
    extra = [name for name in fit.extra if name in kept and not fit.blueprint.ignores(name)]
    if extra and not config.get("quantization_config"):
        log.warning(
            "%s has no place for %s. They are written, but it will not load them.",
            fit.blueprint.name,
            some_of(extra, 3),
        )


def missing_code(config: dict[str, Any], at_hand: Collection[str]) -> list[str]:
    """Warns of the files that the config names and the source lacks, and returns their names."""
    classes = [name for _, name in leaves(config.get("auto_map")) if isinstance(name, str) and "--" not in name]
    files = [name for name in files_named_by({"auto_map": classes}) if name not in at_hand]
    if files:
        log.warning("The model has code of its own. Copy %s, and what that imports, into the folder.", some_of(files))
    return files
