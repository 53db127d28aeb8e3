"""Writes a Hugging Face model folder."""

from typing import Any

from shardckpt.conversion.source import METADATA, json_object
from shardckpt.conversion.writers.output import Files, json_file, text_file
from shardckpt.conversion.writers.safetensors import safetensors_file
from shardckpt.format.values import TensorLeaf
from shardckpt.frameworks.huggingface.details import recorded_code

SHARD_BYTES = 5 << 30


def model_files(weights: dict[str, TensorLeaf], details: dict[str, Any]) -> Files:
    """Takes the tree and the details that `as_pretrained` leaves."""
    config = json_object(details["config"], "The recorded config")
    stem = "diffusion_pytorch_model" if "_diffusers_version" in config else "model"
    files = weight_files(weights, SHARD_BYTES, stem, details.get(METADATA))
    files |= {name: text_file(text) for name, text in recorded_code(details).items()}
    if "generation_config" in details:
        files["generation_config.json"] = json_file(json_object(details["generation_config"], "The generation config"))
    return {**files, "config.json": json_file(config)}


def weight_files(weights: dict[str, TensorLeaf], limit: int, stem: str = "model", metadata: object = None) -> Files:
    """One file, or several of at most `limit` bytes and their index."""
    shards: list[dict[str, TensorLeaf]] = [{}]
    size = 0
    for name, tensor in weights.items():
        if size and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return {f"{stem}.safetensors": safetensors_file(weights, metadata)}

    by_name = {f"{stem}-{at:05d}-of-{len(shards):05d}.safetensors": shard for at, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in weights.values())},
        "weight_map": {key: name for name, shard in by_name.items() for key in shard},
    }
    files = {name: safetensors_file(shard, metadata) for name, shard in by_name.items()}
    return {**files, f"{stem}.safetensors.index.json": json_file(index)}
