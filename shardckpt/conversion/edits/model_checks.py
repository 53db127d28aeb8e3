"""Checks that from_pretrained will find every weight of a model, and ties those that it ties."""

from typing import Any

from shardckpt.conversion.edits import model_config
from shardckpt.conversion.tensors import Derived
from shardckpt.errors import MismatchError
from shardckpt.frameworks.huggingface.pretrained import Blueprint
from shardckpt.frameworks.huggingface.weights import Fitted
from shardckpt.shards.joint import Weights
from shardckpt.shards.lazy import is_equal
from shardckpt.text import some_of


def check_fit(fit: Fitted, config: dict[str, Any]) -> None:
    blueprint, missing, misshapen = fit.blueprint, fit.missing, fit.misshapen
    if config.get("quantization_config"):  # a quantized layer has names and shapes of its own
        layers = {".".join(parts[:end]) for parts in (x.split(".") for x in fit.weights) for end in range(len(parts))}
        missing, misshapen = [name for name in missing if name.rpartition(".")[0] not in layers], []
    problems = []
    if missing:
        instead = f" It has {some_of(fit.extra, 3)}." if fit.extra else ""
        problems.append(f"The source lacks {some_of(missing, 3)}, which from_pretrained would fill at random.{instead}")
    if misshapen:
        shapes = (f"{name} is {fit.weights[name].shape} and not {blueprint.shapes[name]}" for name in misshapen)
        problems.append(f"The shapes differ: {some_of(shapes, 2)}.")
    if not problems:
        return
    raise MismatchError(
        f"The weights do not fit the config's {blueprint.name}. {' '.join(problems)} Pass the right config.json with "
        "--config, or use --to safetensors."
    )


def with_ties(weights: Weights, blueprint: Blueprint) -> tuple[Weights, list[str]]:
    """Some formats store tied weights once, and some as copies. Also returns those that should be tied, and differ."""
    tied, differing = dict(weights), []
    for names in blueprint.ties:
        if first := next((weights[name] for name in names if name in weights), None):
            odd = [name for name in names if not is_equal(weights.get(name, first), first)]
            tied.update((name, first) for name in names if name not in odd)
            differing += odd
    return tied, differing


def untied(weights: Weights, blueprint: Blueprint, config: dict[str, Any]) -> Weights:
    """Changes the config as PEFT does. That may undo other ties too, whose weights then each need a copy."""
    model_config.untie(config)
    intact = Blueprint(blueprint.name, config, len(blueprint.shapes)).ties
    loose = {name for names in blueprint.ties if names not in intact for name in names}
    return {name: Derived(leaf.dtype, leaf) if name in loose else leaf for name, leaf in weights.items()}
