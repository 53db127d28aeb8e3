"""PEFT's names for files and tensors. A live model has the adapter's name in its keys, and the files do not."""

import re
from typing import Any, NamedTuple

from shardckpt.conversion.source import json_object
from shardckpt.errors import NotFoundError, UnsupportedError, UsageError
from shardckpt.text import some_of

CONFIG = "adapter_config.json"
DEFAULT = "default"
PREFIX = "base_model.model."
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_KINDS = ("LORA", "IA3")
SLOT = r"(lora_\w+|ia3_l|modules_to_save|trainable_tokens_delta)"
_IN_MODEL = re.compile(rf"(?:(.*)\.)?{SLOT}\.([^.]+)(\..*)?")
MAGNITUDE = "lora_magnitude_vector"


class AdapterPart(NamedTuple):
    module: str  # the one that the adapter wraps
    slot: str  # the kind of part, such as lora_A
    adapter: str
    rest: str  # of the key, with its dot


def adapter_part(key: str) -> AdapterPart | None:
    """For a live model's key. None where it is no adapter's."""
    match = _IN_MODEL.fullmatch(key)
    return AdapterPart(match[1] or "", match[2], match[3], match[4] or "") if match else None


def adapters_of(details: dict[str, Any], wanted: str | None) -> dict[str, dict[str, Any]]:
    recorded = details.get("adapters")
    if not isinstance(recorded, dict) or not recorded:
        raise UsageError(f"The source does not record an adapter's config. Pass its {CONFIG} with --config.")
    if wanted is not None and wanted not in recorded:
        raise NotFoundError(f"There is no adapter {wanted}. The source has {some_of(recorded)}.")
    return {
        name: json_object(text, f"The config of {name}") for name, text in recorded.items() if wanted in (None, name)
    }


def require_known_kind(config: dict[str, Any]) -> None:
    if config.get("peft_type") not in _KINDS:
        raise UnsupportedError(f"Adapters of type {config.get('peft_type')} are not supported, only LORA and IA3.")
