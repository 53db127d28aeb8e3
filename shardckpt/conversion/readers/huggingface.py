"""Reads a Hugging Face model folder."""

import json
import re
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

from shardckpt.conversion.readers.placeholders import refuse_placeholders
from shardckpt.conversion.readers.single_file import read_whole_file
from shardckpt.conversion.regions import Region
from shardckpt.conversion.small_files import named_file, read_json
from shardckpt.conversion.source import METADATA, Source
from shardckpt.errors import DamagedError, UsageError
from shardckpt.frameworks.huggingface.weights import AS_IN_FILES
from shardckpt.storage.location import Location
from shardckpt.text import some_of

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model_fsdp.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
)
# As in model.fp16.safetensors, model.safetensors.index.fp16.json and model.safetensors.fp16.index.json
_VARIANT = re.compile(r"\.(?!index\.)(\w+)(?=\.(safetensors|bin|index\.json|json)$)")
CONFIG_FILES = {"config": "config.json", "generation_config": "generation_config.json"}


def weights_among(folder: Location, names: Collection[str]) -> str | None:
    """The file that from_pretrained would take, or else that of the folder's only variant."""
    if plain := next((name for name in WEIGHT_FILES if name in names), None):
        return plain
    variants: dict[str, str] = {}
    for name in sorted(filter(is_a_variant, names), key=lambda name: WEIGHT_FILES.index(_without_variant(name))):
        variants.setdefault(_variant_of(name) or "", name)
    if len(variants) > 1:
        raise UsageError(f"{folder} has several variants: {some_of(variants.values())}. Pass one of those files.")
    return next(iter(variants.values()), None)


def is_a_variant(name: str) -> bool:
    return name not in WEIGHT_FILES and _without_variant(name) in WEIGHT_FILES


def _variant_of(name: str) -> str | None:
    return match[1] if (match := _VARIANT.search(name)) else None


def _without_variant(name: str) -> str:
    return _VARIANT.sub("", name, count=1)


def read_weights(file: Location, details: dict[str, Any]) -> dict[str, Any]:
    """The metadata of a safetensors header goes to `details`."""
    if not file.stat():
        raise DamagedError(f"{file} is missing.")
    source = read_whole_file(Region.whole(file))
    weights = source.tree
    if not isinstance(weights, dict) or not all(isinstance(name, str) for name in weights):
        raise DamagedError(f"{file} does not hold a state dict.")
    refuse_placeholders(weights, file)
    if metadata := source.details(()).get(METADATA):
        details[METADATA] = details.get(METADATA, {}) | metadata
    return weights


def files_of(folder: Location, name: str) -> dict[str, Location]:
    """For an index, the file of each tensor that it lists."""
    if not name.endswith(".json"):
        return {}
    places = read_json(folder / name).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise DamagedError(f"{folder / name} has no weight_map.")
    return {key: named_file(folder, place, folder / name) for key, place in places.items()}


def read_model(folder: Location, name: str) -> Source:
    source = Source("Hugging Face model", {}, files=[name])
    details, files = source.details(("model",)), files_of(folder, name)
    shards = {file: read_weights(file, details) for file in dict.fromkeys(files.values() or [folder / name])}
    if absent := [f"{key} ({file.name})" for key, file in files.items() if key not in shards[file]]:
        raise DamagedError(f"{folder / name} lists tensors that their files do not hold: {some_of(absent, 3)}.")
    weights = OrderedDict((key, shards[file][key]) for key, file in files.items())
    unlisted = {key: tensor for shard in shards.values() for key, tensor in shard.items() if key not in weights}
    source.tree["model"] = weights | unlisted
    # accelerate gives a plain state dict the same file name, and writes no config.
    if (folder / CONFIG_FILES["config"]).stat():
        details[AS_IN_FILES] = True
    return source


def read_configs(folder: Location, names: Collection[str], details: dict[str, Any]) -> list[str]:
    """Returns the names of the files that it read."""
    present = {key: name for key, name in CONFIG_FILES.items() if name in names}
    details.update((key, json.dumps(read_json(folder / name))) for key, name in present.items())
    return list(present.values())
