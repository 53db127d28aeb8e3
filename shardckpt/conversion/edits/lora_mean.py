"""The mean of LoRA adapters. An adapter's change is the product of two factors, so it is not linear in both."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch

from shardckpt.conversion.edits.lora_merge import PAIRS, unusual_settings
from shardckpt.conversion.peft_adapter import adapter_part, adapters_of
from shardckpt.errors import MismatchError, UnsupportedError
from shardckpt.format.boxes import Box, intersect
from shardckpt.format.values import TensorLeaf
from shardckpt.shards.joint import Weights
from shardckpt.shards.lazy import Computed, is_equal, read_box
from shardckpt.text import some_of

_FACTORS = {"lora_A": "lora_B", "lora_down": "lora_up", "lora.down": "lora.up", "lora_embedding_A": "lora_embedding_B"}
_LINEAR_KINDS = ("LORA", "IA3", "PROMPT_TUNING", "LN_TUNING", "TRAINABLE_TOKENS")
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")
_WAY_ON = "Merge each with --merge-lora, and average those."


class _SideBySide(Computed):
    def __init__(self, parts: Sequence[TensorLeaf], axis: int) -> None:
        shape = list(parts[-1].shape)
        shape[axis] *= len(parts)
        super().__init__(parts[-1].dtype, tuple(shape))
        self._parts, self._axis = parts, axis

    def read_into(self, box: Box, out: torch.Tensor) -> None:
        for number, part in enumerate(self._parts):
            offset = tuple(number * size * (axis == self._axis) for axis, size in enumerate(part.shape))
            if overlap := intersect(place := Box(offset, part.shape), box):
                inner = Box(tuple(span.start for span in overlap.slices_in(place)), overlap.size)
                out[overlap.slices_in(box)] = read_box(part, inner)


def joined_factors(sources: Sequence[Weights], details: Sequence[dict[str, Any]], may_grow: bool) -> Weights:
    """The tensors to take in the place of means, if any. It then changes the last source's `details` to suit them.

    The factors of n adapters side by side add up their changes, and n times the rank divides that by n.
    """
    configs = [adapters_of(each, None) if each.get("adapters") else {} for each in details]
    _require_a_mean(configs)
    if _is_linear(sources):
        return {}

    if not (may_grow and configs[-1]):
        raise UnsupportedError(
            "The mean of LoRA's factors is not the mean of the adapters' changes. Pass --to peft, for an adapter of a "
            "higher rank that is. Or merge each with --merge-lora, and average those."
        )
    if odd := [setting for config in configs[-1].values() for setting in unusual_settings(config)]:
        raise UnsupportedError(f"Cannot average adapters with {some_of(odd)}. {_WAY_ON}")
    details[-1]["adapters"] = {name: json.dumps(_grown(each, len(sources))) for name, each in configs[-1].items()}
    return _side_by_side(sources)


def _require_a_mean(configs: list[dict[str, dict[str, Any]]]) -> None:
    """Takes the configs of each source's adapters, by name."""
    for name, config in configs[-1].items():
        if config.get("peft_type") not in _LINEAR_KINDS or config.get("use_dora"):
            raise UnsupportedError(f"The adapter {name} is of a kind whose changes have no mean here. {_WAY_ON}")
        if any(each[name].get(key) != config.get(key) for each in configs if name in each for key in _SCALING):
            raise MismatchError(f"The adapters {name} are scaled differently. {_WAY_ON}")


def _side_by_side(sources: Sequence[Weights]) -> Weights:
    """Each factor is joined along the axis of its rank."""
    axes = {**dict.fromkeys(PAIRS, 0), **dict.fromkeys(PAIRS.values(), 1)}
    slots = {name: part.slot for name in sources[-1] if (part := adapter_part(name)) and part.slot in axes}
    return {name: _SideBySide([each[name] for each in sources], axes[slot]) for name, slot in slots.items()}


def _is_linear(sources: Sequence[Weights]) -> bool:
    """As where there are no factors, or one of each pair was frozen."""
    last = sources[-1]
    pairs = [(name, name.replace(down, up)) for name in last for down, up in _FACTORS.items() if down in name]

    def is_shared(name: str) -> bool:
        return all(is_equal(each[name], last[name]) for each in sources[:-1])

    return all(is_shared(down) or is_shared(up) for down, up in pairs if up in last)


def _grown(config: dict[str, Any], count: int) -> dict[str, Any]:
    """rsLoRA divides by the root of the rank, so its alpha has to do the rest."""
    grown = {**config, "r": config["r"] * count}
    grown["rank_pattern"] = {key: rank * count for key, rank in (config.get("rank_pattern") or {}).items()}
    if config.get("use_rslora"):
        grown["lora_alpha"] = config["lora_alpha"] / math.sqrt(count)
        alphas = (config.get("alpha_pattern") or {}).items()
        grown["alpha_pattern"] = {key: alpha / math.sqrt(count) for key, alpha in alphas}
    return grown
