"""Gives saved weights the names and forms that a transformers model has in memory."""

from typing import NamedTuple

from shardckpt.frameworks.huggingface.pretrained import Blueprint
from shardckpt.shards.joint import Weights

AS_IN_FILES = "pretrained"  # the detail of a module whose weights are as save_pretrained wrote them


class Fitted(NamedTuple):
    """`conversions` is None where the weights were taken as they were."""

    blueprint: Blueprint
    weights: Weights
    conversions: list[str] | None
    missing: list[str]
    misshapen: list[str]

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.misshapen)

    @property
    def extra(self) -> list[str]:
        return [name for name in self.weights if name not in self.blueprint.shapes]


def _judged(blueprint: Blueprint, weights: Weights, conversions: list[str] | None) -> Fitted:
    misshapen = [name for name, leaf in weights.items() if blueprint.shapes.get(name, leaf.shape) != leaf.shape]
    return Fitted(blueprint, weights, conversions, blueprint.missing(weights), misshapen)


def fitted(blueprint: Blueprint, weights: Weights, is_as_in_files: bool) -> Fitted:
    """Some conversions change only values, so names and shapes alone cannot tell which form weights are in."""
    plain = _judged(blueprint, weights, None)
    if not is_as_in_files and not plain.faults:
        return plain
    converted = _judged(blueprint, *blueprint.from_files(weights))
    ranked = (converted, plain) if is_as_in_files else (plain, converted)
    return min(ranked, key=lambda each: (len(each.missing), len(each.misshapen)))
