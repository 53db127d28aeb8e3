"""Folds a LoRA adapter into its base weights, as PEFT's merge_and_unload does."""

import math
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch

from shardckpt.conversion.peft_adapter import PREFIX, AdapterPart, adapter_part
from shardckpt.conversion.source import json_object
from shardckpt.conversion.tensors import Derived
from shardckpt.errors import MismatchError, UnsupportedError
from shardckpt.format.boxes import Box, whole
from shardckpt.format.envelope import parsing
from shardckpt.format.values import TensorLeaf
from shardckpt.host.tensors import FLOATS
from shardckpt.shards.joint import Weights
from shardckpt.shards.lazy import read_box
from shardckpt.text import some_of

# Any other setting that is switched on may change what the adapter computes.
_PLAIN_SETTINGS = frozenset(
    "task_type peft_type auto_mapping peft_version base_model_name_or_path revision inference_mode r target_modules "
    "exclude_modules lora_alpha lora_dropout fan_in_fan_out bias use_rslora modules_to_save init_lora_weights "
    "layers_to_transform layers_pattern rank_pattern alpha_pattern megatron_core qalora_group_size eva_config "
    "runtime_config ensure_weight_tying".split()
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
PAIRS = {"lora_A": "lora_B", "lora_embedding_A": "lora_embedding_B"}


class _Merged(Derived):
    def __init__(
        self, base: TensorLeaf, a: TensorLeaf, b: TensorLeaf, scale: float, transposed: bool, is_linear: bool
    ) -> None:
        super().__init__(base.dtype, base, a, b)
        self._scale, self._transposed, self._is_linear = scale, transposed, is_linear

    def compute(self, box: Box) -> torch.Tensor:
        base, a, b = self.inputs
        down, up = (read_box(factor, dtype="float32").flatten(1) for factor in (a, b))
        rows, *rest = box.slices_in(whole(self.shape))
        delta = (up @ down[:, rows]).T if self._transposed else up[rows] @ down
        delta = (delta * self._scale).reshape(-1, *self.shape[1:])[(slice(None), *rest)]
        delta = delta.to(getattr(torch, a.dtype))
        # PEFT adds a linear layer's delta as it is, and rounds any other first.
        return read_box(base, box).add_(delta if self._is_linear else delta.to(getattr(torch, base.dtype)))


def plain_name(key: str) -> str:
    return key.removeprefix(PREFIX).replace(".base_layer.", ".").replace(".original_module.", ".")


def adapted_names(weights: Weights, adapters: Collection[str]) -> set[str]:
    """The base model's weights that these adapters add to."""
    parts = filter(None, map(adapter_part, weights))
    return {f"{plain_name(module)}.weight" for module, slot, name, _ in parts if slot in PAIRS and name in adapters}


def merge_into(
    model: Weights,
    weights: Weights,
    adapters: dict[str, dict[str, Any]],
    details: dict[str, Any],
    of_files: dict[str, Any] | None,
) -> bool:
    """Changes `model` by the adapters' parts in `weights`. Returns whether a head or an embedding got its own copy.

    `of_files` has the details of a base whose ties are not known, as its files hold each tensor once.
    """
    uses, is_untied = Counter(map(id, model.values())), False
    for name, config in adapters.items():
        parts = _parts_of(name, weights)
        for (module, slot, _, rest), tensor in parts.items():
            module_name = module.removeprefix(PREFIX)
            key = f"{module_name}.weight"
            if slot == "modules_to_save":
                is_untied |= any(word in module_name for word in ("lm_head", "embed", "wte"))
                model[module_name + rest] = tensor
            elif slot not in (*PAIRS, *PAIRS.values()):
                raise UnsupportedError(f"Cannot merge an adapter that has {slot}.")
            elif slot in PAIRS and name not in details.get("merged", ()):
                if key not in model:
                    raise MismatchError(
                        f"The base model has no {key}. Pass the model that the adapter was trained on with --base."
                    )
                may_be_tied = of_files is not None and slot != "lora_A" and _may_be_tied(key, model, of_files)
                if uses[id(model[key])] > 1 or may_be_tied:
                    raise UnsupportedError(f"{key} is tied to another weight, which merging would change too.")
                with parsing(f"The adapter of {module_name}"):
                    up = parts[AdapterPart(module, PAIRS[slot], name, rest)]
                    model[key] = _merge_layer(model[key], tensor, up, key, slot, config)
    return is_untied


def _parts_of(adapter: str, weights: Weights) -> dict[AdapterPart, TensorLeaf]:
    parts = {part: tensor for key, tensor in weights.items() if (part := adapter_part(key)) and part.adapter == adapter}
    if not parts:
        raise MismatchError(f"The source holds no weights of the adapter {adapter}.")
    return parts


def _may_be_tied(embedding: str, weights: dict[str, TensorLeaf], details: dict[str, Any]) -> bool:
    """A model's files leave out a head that is tied to the token embedding."""
    vocabulary = json_object(details.get("config", "{}"), "The recorded config").get("vocab_size")
    return "lm_head.weight" not in weights and vocabulary in (None, *weights[embedding].shape[:1])


def unusual_settings(config: dict[str, Any]) -> list[str]:
    return [key for key, value in config.items() if value and key not in _PLAIN_SETTINGS]


def require_mergeable(config: dict[str, Any], onto_other_base: bool) -> None:
    odd = unusual_settings(config)
    if config.get("peft_type") != "LORA":
        odd = [f"peft_type {config.get('peft_type')}"]
    elif onto_other_base and config.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE:
        odd.append(f"init_lora_weights={config['init_lora_weights']}")
    if odd:
        raise UnsupportedError(
            f"Cannot merge an adapter with {some_of(odd)}. Use --to peft, and PEFT's merge_and_unload."
        )


def _merge_layer(
    base: TensorLeaf, a: TensorLeaf, b: TensorLeaf, key: str, slot: str, config: dict[str, Any]
) -> _Merged:
    module, rank = key.removesuffix(".weight"), a.shape[0]
    patterns = config.get("alpha_pattern") or {}
    try:
        alpha = next((patterns[p] for p in patterns if re.fullmatch(rf"(.*\.)?({p})", module)), config["lora_alpha"])
    except re.error as error:
        raise ValueError(f"alpha_pattern: {error}") from None
    shape = (b.shape[0], *a.shape[1:])
    transposed = slot != "lora_A" or (
        len(shape) == 2 and (config.get("fan_in_fan_out") if shape[0] == shape[1] else shape != base.shape)
    )
    if base.shape != (shape[::-1] if transposed else shape) or math.prod(b.shape[1:]) != rank:
        raise MismatchError(
            f"{key} has the shape {base.shape}, which does not fit its adapter. Is the base model right?"
        )
    if base.dtype not in FLOATS:
        raise UnsupportedError(f"{key} is quantized ({base.dtype}). Pass the unquantized model with --base.")
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return _Merged(base, a, b, scale, bool(transposed), slot == "lora_A" and len(shape) == 2)
