"""Writes PEFT adapter folders."""

import re
from typing import Any

from shardckpt.conversion.peft_adapter import (
    CONFIG,
    DEFAULT,
    MAGNITUDE,
    PREFIX,
    WEIGHT_FILES,
    adapter_part,
    adapters_of,
    require_known_kind,
)
from shardckpt.conversion.source import METADATA
from shardckpt.conversion.writers.output import Files, json_file
from shardckpt.conversion.writers.safetensors import safetensors_file
from shardckpt.errors import NotFoundError, UsageError
from shardckpt.format.values import TensorLeaf


def adapter_files(
    weights: dict[str, TensorLeaf], details: dict[str, Any], wanted: str | None, keep_folders: bool = False
) -> Files:
    """With `keep_folders`, even a lone adapter goes into the folder that has its name, as PEFT would put it."""
    adapters = adapters_of(details, wanted)
    files: Files = {}
    for name, config in sorted(adapters.items(), key=lambda item: item[0] == DEFAULT):
        require_known_kind(config)
        has_folder = name != DEFAULT and (keep_folders or len(adapters) > 1)
        if has_folder and not re.fullmatch(r"\w[\w -]*", name):
            raise UsageError(f"The adapter name {name!r} cannot be a folder's. Export it alone, with --adapter.")
        folder = f"{name}/" if has_folder else ""
        files[folder + WEIGHT_FILES[0]] = safetensors_file(
            _adapter_weights(weights, name, config, details.get("resized")), details.get(METADATA)
        )
        files[folder + CONFIG] = json_file({**config, "inference_mode": True})
    return files


def not_exported(weights: dict[str, TensorLeaf], details: dict[str, Any], wanted: str | None) -> list[str]:
    adapters = adapters_of(details, wanted)
    own = (_adapter_weights(weights, name, config, details.get("resized")) for name, config in adapters.items())
    kept = {id(tensor) for each in own for tensor in each.values()}
    parts = (adapter_part(key) for key, tensor in weights.items() if id(tensor) not in kept)
    return [f"the adapter {part.adapter}" if part else "the base model's weights" for part in parts]


def _adapter_weights(
    weights: dict[str, TensorLeaf], adapter: str, config: dict[str, Any], resized: Any
) -> dict[str, TensorLeaf]:
    own, wrapped = {}, set()
    for key, tensor in weights.items():
        if (part := adapter_part(key)) and part.adapter == adapter:
            module, slot, _, rest = part
            wrapped.add(module)
            own[_name_in_file(module, slot, rest)] = tensor
    if not own:
        raise NotFoundError(f"The source holds no weights of the adapter {adapter}.")
    for key, tensor in weights.items():
        trained_bias = key.endswith(".bias") and (
            config.get("bias") == "all"
            or (config.get("bias") == "lora_only" and key.removesuffix(".base_layer.bias") in wrapped)
        )
        if not adapter_part(key) and ".original_module." not in key and (trained_bias or key in (resized or ())):
            own.setdefault(key, tensor)
    return {PREFIX + key.removeprefix(PREFIX): tensor for key, tensor in own.items()}


def _name_in_file(module: str, slot: str, rest: str) -> str:
    if slot == "modules_to_save":
        return module + rest
    return f"{module}.{slot}" if slot == MAGNITUDE else f"{module}.{slot}{rest}"
