"""Reads and writes Hugging Face model folders."""

import json
from collections import OrderedDict
from typing import Any

from shardckpt.conversion.files import read_whole_file
from shardckpt.conversion.output import Files, json_file, safetensors_file
from shardckpt.conversion.regions import Region
from shardckpt.conversion.source import Source, json_object, named_file, read_json, refuse_placeholders
from shardckpt.errors import DamagedError, UsageError
from shardckpt.format.values import TensorLeaf
from shardckpt.storage.location import Location
from shardckpt.text import some_of

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
CONFIG_FILES = {"config": "config.json", "generation_config": "generation_config.json"}
SHARD_BYTES = 5 << 30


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


def model_files(weights: dict[str, TensorLeaf], details: dict[str, Any], dtype: str | None) -> Files:
    if "config" not in details:
        raise UsageError("The source does not record the model's config. Pass its config.json with --config.")
    if any(".lora_" in name or name.startswith("base_model.model.") for name in weights):
        raise UsageError(
            "The source is a PEFT model. Pass --merge-lora for merged weights, or --to peft for the adapter."
        )
    config = json_object(details["config"], "The recorded config")
    floats = [tensor for tensor in weights.values() if "float" in tensor.dtype]
    if floats:  # from_pretrained casts to what the config says
        config["torch_dtype" if "torch_dtype" in config else "dtype"] = (
            dtype or max(floats, key=lambda t: t.nbytes).dtype
        )
    head = weights.get("lm_head.weight")
    if head is not None and config.get("tie_word_embeddings", True):
        if sum(tensor is head for tensor in weights.values()) > 1:
            weights = {name: tensor for name, tensor in weights.items() if name != "lm_head.weight"}
        elif details.get("untied"):
            config["tie_word_embeddings"] = False
    shards: list[dict[str, TensorLeaf]] = [{}]
    size = 0
    for name, tensor in weights.items():
        if size and size + tensor.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    names = [f"model-{at + 1:05d}-of-{len(shards):05d}.safetensors" for at in range(len(shards))]
    names = names if len(shards) > 1 else ["model.safetensors"]
    files = {name: safetensors_file(shard) for name, shard in zip(names, shards, strict=True)}
    if len(shards) > 1:
        places = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        total = sum(tensor.nbytes for tensor in weights.values())
        files["model.safetensors.index.json"] = json_file({"metadata": {"total_size": total}, "weight_map": places})
    if "generation_config" in details:
        files["generation_config.json"] = json_file(json_object(details["generation_config"], "The generation config"))
    return {**files, "config.json": json_file(config)}


def read_configs(folder: Location, names: Any, details: dict[str, Any]) -> None:
    details.update((key, json.dumps(read_json(folder / name))) for key, name in CONFIG_FILES.items() if name in names)
