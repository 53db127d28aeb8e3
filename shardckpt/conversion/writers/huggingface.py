"""Writes a Hugging Face model folder."""

from typing import Any

from shardckpt.conversion.source import METADATA, json_object
from shardckpt.conversion.writers.output import Files, json_file
from shardckpt.conversion.writers.safetensors import safetensors_file
from shardckpt.format.values import TensorLeaf

SHARD_BYTES = 5 << 30


def model_files(weights: dict[str, TensorLeaf], details: dict[str, Any]) -> Files:
    """Takes the tree and the details that `as_pretrained` leaves."""
    config = json_object(details["config"], "The recorded config")
    stem = "diffusion_pytorch_model" if "_diffusers_version" in config else "model"
    shards: list[dict[str, TensorLeaf]] = [{}]
    size = 0
    for name, tensor in weights.items():
        if size and size + tensor.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    names = [f"{stem}-{at + 1:05d}-of-{len(shards):05d}.safetensors" for at in range(len(shards))]
    names = names if len(shards) > 1 else [f"{stem}.safetensors"]
    files = {name: safetensors_file(shard, details.get(METADATA)) for name, shard in zip(names, shards, strict=True)}
    if len(shards) > 1:
        places = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        total = sum(tensor.nbytes for tensor in weights.values())
        files[f"{stem}.safetensors.index.json"] = json_file({"metadata": {"total_size": total}, "weight_map": places})
    if "generation_config" in details:
        files["generation_config.json"] = json_file(json_object(details["generation_config"], "The generation config"))
    return {**files, "config.json": json_file(config)}
