"""Writes a Hugging Face model folder."""

from typing import Any

from shardckpt.conversion.source import json_object
from shardckpt.conversion.writers.output import Files, json_file
from shardckpt.conversion.writers.safetensors import safetensors_file
from shardckpt.errors import UsageError
from shardckpt.format.values import TensorLeaf

SHARD_BYTES = 5 << 30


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
