"""Reads and writes PEFT adapter folders. A live model has the adapter's name in its keys, and the files do not."""

import json
import re
from collections import OrderedDict
from typing import Any

from shardckpt.conversion.huggingface import read_weights
from shardckpt.conversion.output import Files, json_file, safetensors_file
from shardckpt.conversion.source import Source, json_object, read_json
from shardckpt.errors import DamagedError, NotFoundError, UnsupportedError, UsageError
from shardckpt.format.manifest import TRAINABLE_ONLY
from shardckpt.format.values import TensorLeaf
from shardckpt.storage.location import Location
from shardckpt.text import some_of

CONFIG = "adapter_config.json"
DEFAULT = "default"
PREFIX = "base_model.model."
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_KINDS = ("LORA", "IA3")
_SLOT = r"(lora_\w+|ia3_l|modules_to_save|trainable_tokens_delta)"
_IN_MODEL = re.compile(rf"(?:(.*)\.)?{_SLOT}\.([^.]+)(\..*)?")
_IN_FILE = re.compile(rf"(.*\.{_SLOT})(\..*)?")
_MAGNITUDE = "lora_magnitude_vector"


def adapter_part(key: str) -> tuple[str, str, str, str] | None:
    """For a live model's key: the wrapped module, the kind of part, the adapter's name, and the rest."""
    match = _IN_MODEL.fullmatch(key)
    return (match[1] or "", match[2], match[3], match[4] or "") if match else None


def adapters_of(details: dict[str, Any], wanted: str | None) -> dict[str, dict[str, Any]]:
    recorded = details.get("adapters")
    if not isinstance(recorded, dict) or not recorded:
        raise UsageError(f"The source does not record an adapter's config. Pass its {CONFIG} with --config.")
    if wanted is not None and wanted not in recorded:
        raise NotFoundError(f"There is no adapter {wanted}. The source has {some_of(recorded)}.")
    return {
        name: json_object(text, f"The config of {name}") for name, text in recorded.items() if wanted in (None, name)
    }


def _require_known_kind(config: dict[str, Any]) -> None:
    if config.get("peft_type") not in _KINDS:
        raise UnsupportedError(f"Adapters of type {config.get('peft_type')} are not supported, only LORA and IA3.")


def adapter_folders(folder: Location) -> dict[str, Location]:
    """PEFT keeps the default adapter in the folder itself, and each other one in a folder of its name."""
    entries = folder.list()
    inner = {
        name: folder / name for name, entry in sorted(entries.items()) if entry.is_folder and "checkpoint-" not in name
    }
    return ({DEFAULT: folder} if CONFIG in entries else {}) | {n: f for n, f in inner.items() if (f / CONFIG).stat()}


def read_adapters(folders: dict[str, Location]) -> Source:
    weights: dict[str, Any] = OrderedDict()
    source = Source("PEFT adapter", {"model": weights}, partial=TRAINABLE_ONLY)
    details = source.details(("model",))
    details.update(adapters={}, resized=[])
    for name, folder in folders.items():
        config = read_json(folder / CONFIG)
        _require_known_kind(config)
        details["adapters"][name] = json.dumps(config)
        file = next((folder / file for file in _WEIGHT_FILES if (folder / file).stat()), None)
        if file is None:
            raise DamagedError(f"{folder / _WEIGHT_FILES[0]} is missing.")
        for key, tensor in read_weights(file).items():
            live = _live_key(key, name, config)
            weights[live] = tensor
            if not adapter_part(live):
                details["resized"].append(live)
    return source


def _live_key(key: str, adapter: str, config: dict[str, Any]) -> str:
    if match := _IN_FILE.fullmatch(key):
        return f"{match[1]}.{adapter}{match[3] or ('.weight' if match[2] == _MAGNITUDE else '')}"
    parts, copied = key.split("."), config.get("modules_to_save")
    endings = tuple(map(str, copied)) if isinstance(copied, list) else ()
    for end in range(1, len(parts)):
        if ".".join(parts[:end]).endswith(endings):
            return ".".join((*parts[:end], "modules_to_save", adapter, *parts[end:]))
    return key


def adapter_files(weights: dict[str, TensorLeaf], details: dict[str, Any], wanted: str | None) -> Files:
    adapters = adapters_of(details, wanted)
    files: Files = {}
    for name, config in sorted(adapters.items(), key=lambda item: item[0] == DEFAULT):
        _require_known_kind(config)
        if len(adapters) > 1 and not re.fullmatch(r"\w[\w -]*", name):
            raise UsageError(f"The adapter name {name!r} cannot be a folder's. Export it alone, with --adapter.")
        folder = "" if name == DEFAULT or len(adapters) == 1 else f"{name}/"
        files[folder + _WEIGHT_FILES[0]] = safetensors_file(
            _adapter_weights(weights, name, config, details.get("resized"))
        )
        files[folder + CONFIG] = json_file({**config, "inference_mode": True})
    return files


def _adapter_weights(
    weights: dict[str, TensorLeaf], adapter: str, config: dict[str, Any], resized: Any
) -> dict[str, TensorLeaf]:
    own, wrapped = {}, set()
    for key, tensor in weights.items():
        if (part := adapter_part(key)) and part[2] == adapter:
            module, slot, _, rest = part
            wrapped.add(module)
            own[
                module + rest if slot == "modules_to_save" else f"{module}.{slot}{'' if slot == _MAGNITUDE else rest}"
            ] = tensor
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
