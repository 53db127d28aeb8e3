"""Reads a Hugging Face model folder."""

import json
from collections import OrderedDict
from typing import Any

from shardckpt.conversion.readers.placeholders import refuse_placeholders
from shardckpt.conversion.readers.single_file import read_whole_file
from shardckpt.conversion.readers.small_files import named_file, read_json
from shardckpt.conversion.regions import Region
from shardckpt.conversion.source import Source
from shardckpt.errors import DamagedError
from shardckpt.storage.location import Location
from shardckpt.text import some_of

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
CONFIG_FILES = {"config": "config.json", "generation_config": "generation_config.json"}


def read_weights(file: Location) -> dict[str, Any]:
    if not file.stat():
        raise DamagedError(f"{file} is missing.")
    weights = read_whole_file(Region.whole(file)).tree
    if not isinstance(weights, dict) or not all(isinstance(name, str) for name in weights):
        raise DamagedError(f"{file} does not hold a state dict.")
    refuse_placeholders(weights, file)
    return weights


def read_model(folder: Location, name: str) -> Source:
    if not name.endswith(".json"):
        return Source("Hugging Face model", {"model": OrderedDict(read_weights(folder / name))})
    places = read_json(folder / name).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise DamagedError(f"{folder / name} has no weight_map.")
    files = {key: named_file(folder, place, folder / name) for key, place in places.items()}
    shards = {file: read_weights(file) for file in dict.fromkeys(files.values())}
    if absent := [f"{key} ({file.name})" for key, file in files.items() if key not in shards[file]]:
        raise DamagedError(f"{folder / name} lists tensors that their files do not hold: {some_of(absent, 3)}.")
    weights = OrderedDict((key, shards[file][key]) for key, file in files.items())
    unlisted = {key: tensor for shard in shards.values() for key, tensor in shard.items() if key not in weights}
    return Source("Hugging Face model", {"model": weights | unlisted})


def read_configs(folder: Location, names: Any, details: dict[str, Any]) -> None:
    details.update((key, json.dumps(read_json(folder / name))) for key, name in CONFIG_FILES.items() if name in names)
