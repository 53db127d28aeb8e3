"""Folds a LoRA adapter into its base weights, as PEFT's merge_and_unload does."""

import math
import re
from collections import Counter, OrderedDict
from typing import Any

import torch

from shardckpt.conversion.peft_adapter import DEFAULT, PREFIX, adapter_part, adapters_of
from shardckpt.conversion.source import Source, json_object
from shardckpt.conversion.tensors import Derived
from shardckpt.errors import MismatchError, UnsupportedError, UsageError
from shardckpt.format.boxes import Box, cut, whole
from shardckpt.format.envelope import parsing
from shardckpt.format.values import TensorLeaf, lookup
from shardckpt.state import fingerprint
from shardckpt.stream.lazy import read_box
from shardckpt.stream.tensors import Form, Held, Pace, Sharing
from shardckpt.text import some_of

# Any other setting that is switched on may change what the adapter computes.
_PLAIN_SETTINGS = frozenset(
    "task_type peft_type auto_mapping peft_version base_model_name_or_path revision inference_mode r target_modules "
    "exclude_modules lora_alpha lora_dropout fan_in_fan_out bias use_rslora modules_to_save init_lora_weights "
    "layers_to_transform layers_pattern rank_pattern alpha_pattern megatron_core qalora_group_size eva_config "
    "runtime_config ensure_weight_tying".split()
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_PAIRS = {"lora_A": "lora_B", "lora_embedding_A": "lora_embedding_B"}


class _Merged(Derived):
    def __init__(self, base: TensorLeaf, a: TensorLeaf, b: TensorLeaf, scale: float, transposed: bool) -> None:
        super().__init__(base.dtype, base, a, b)
        self._scale, self._transposed = scale, transposed

    def compute(self, box: Box) -> torch.Tensor:
        base, a, b = self.inputs
        down, up = (read_box(factor, dtype="float32").flatten(1) for factor in (a, b))
        rows, *rest = box.slices_in(whole(self.shape))
        delta = (up @ down[:, rows]).T if self._transposed else up[rows] @ down
        delta = (delta * self._scale).reshape(-1, *self.shape[1:])[(slice(None), *rest)]
        return read_box(base, box).add_(delta.to(getattr(torch, a.dtype)))


def plain_name(key: str) -> str:
    return key.removeprefix(PREFIX).replace(".base_layer.", ".").replace(".original_module.", ".")


def merged(
    weights: dict[str, TensorLeaf], details: dict[str, Any], adapter: str | None, base: dict[str, TensorLeaf] | None
) -> dict[str, TensorLeaf]:
    """The weights under the base model's own names. `base` supplies those that the source left out."""
    adapters = adapters_of(details, adapter)
    if len(adapters) > 1 and DEFAULT not in adapters:
        raise UsageError(f"The source has the adapters {some_of(adapters)}. Choose one with --adapter.")
    name = DEFAULT if DEFAULT in adapters else next(iter(adapters))
    config = adapters[name]
    _require_mergeable(config, base is not None)
    result = OrderedDict(base or {})
    result.update((plain_name(key), tensor) for key, tensor in weights.items() if not adapter_part(key))
    uses = Counter(map(id, result.values()))
    parts = {part: tensor for key, tensor in weights.items() if (part := adapter_part(key)) and part[2] == name}
    if not parts:
        raise MismatchError(f"The source holds no weights of the adapter {name}.")
    for (module, slot, _, rest), tensor in parts.items():
        module_name = module.removeprefix(PREFIX)
        if slot == "modules_to_save":
            details["untied"] = details.get("untied") or any(
                word in module_name for word in ("lm_head", "embed", "wte")
            )
            result[module_name + rest] = tensor
        elif slot in _PAIRS:
            key = f"{module_name}.weight"
            if key not in result:
                raise MismatchError(
                    f"The base model has no {key}. Pass the model that the adapter was trained on with --base."
                )
            if uses[id(result[key])] > 1 or (
                base is not None and slot != "lora_A" and _may_be_tied(key, result, details)
            ):
                raise UnsupportedError(f"{key} is tied to another weight, which merging would change too.")
            with parsing(f"The adapter of {module_name}"):
                result[key] = _merge_layer(
                    result[key], tensor, parts[module, _PAIRS[slot], name, rest], key, slot, config
                )
        elif slot not in _PAIRS.values():
            raise UnsupportedError(f"Cannot merge an adapter that has {slot}.")
    return result


def _may_be_tied(embedding: str, weights: dict[str, TensorLeaf], details: dict[str, Any]) -> bool:
    """A model's files leave out a head that is tied to the token embedding."""
    vocabulary = json_object(details.get("config", "{}"), "The recorded config").get("vocab_size")
    return "lm_head.weight" not in weights and vocabulary in (None, *weights[embedding].shape[:1])


def _require_mergeable(config: dict[str, Any], onto_other_base: bool) -> None:
    odd = [key for key, value in config.items() if value and key not in _PLAIN_SETTINGS]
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
    if base.dtype not in ("float16", "bfloat16", "float32", "float64"):
        raise UnsupportedError(f"{key} is quantized ({base.dtype}). Pass the unquantized model with --base.")
    return _Merged(base, a, b, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank), bool(transposed))


def check_base(source: Source, base: dict[str, TensorLeaf]) -> None:
    """Compares a base model with the digests that trainable_only recorded, in the dtype that it was trained in."""
    present = {lookup(saved, ("digest",)) for key, saved in source.base_digests.items() if plain_name(key) in base}
    wrong = []
    for key, saved in source.base_digests.items():
        tensor = base.get(plain_name(key))
        with parsing(f"The digest of {key}"):
            if tensor is None:
                fits = saved["digest"] in present  # tied, and stored under its other name
            else:
                fits = tensor.shape == saved["shape"] and _digest(tensor, saved["dtype"]) == saved["digest"]
        if not fits:
            wrong.append(plain_name(key))
    if wrong:
        raise MismatchError(f"Wrong base model: {some_of(wrong, 3)} are not what the adapter was trained on.")


def _digest(tensor: TensorLeaf, dtype: str) -> int:
    sums = []
    for box in cut(whole(tensor.shape), 4 << 20):
        part = Held(Form(dtype, tensor.shape, (box,), Sharing.SHARDED, Pace.FROZEN), (read_box(tensor, box, dtype),))
        sums += fingerprint.part_sums(part)
    return fingerprint.combined(sums)
