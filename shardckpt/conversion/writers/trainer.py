"""Writes a folder that the stock Hugging Face Trainer resumes from."""

import io
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from shardckpt.conversion.source import Source, beside, json_object
from shardckpt.conversion.writers.output import Files, Output, copied_file, json_file
from shardckpt.conversion.writers.peft import adapter_files
from shardckpt.conversion.writers.pt import write_pt
from shardckpt.conversion.writers.safetensors import safetensors_file
from shardckpt.errors import UsageError
from shardckpt.format.trees import lookup, tensors_in, without
from shardckpt.format.values import TensorLeaf
from shardckpt.run.trainer.stock import STATE_FILE, STATE_KEY, holds_a_model
from shardckpt.state.optimizers.flat_state import MASTER
from shardckpt.state.values.leaves import untagged
from shardckpt.text import log, printable

_TORCH_FILES = ("optimizer", "scheduler", "scaler")


def trainer_files(source: Source) -> Files:
    """Whatever the stock Trainer has no file for is added to the source's `left_out`."""
    tree = source.tree
    if not isinstance(state := lookup(tree, (STATE_KEY,)), str) or not isinstance(lookup(tree, ("model",)), dict):
        raise UsageError("--to trainer takes a whole checkpoint that shardckpt's Trainer wrote. Try --to hf or a .pt.")
    if "engine" in tree:
        log.warning("DeepSpeed's own files are not written, so the stock Trainer resumes from this only without it.")
    source.left_out += beside(tree, [(key,) for key in ("model", STATE_KEY, *_TORCH_FILES)])
    source.check_small_files()
    files = {name: copied_file(file) for name, file in source.small_files.items()}
    if not holds_a_model(files):  # a subclass's own weights are what it resumes from
        files |= _model_files(source)
    files |= {f"{key}.pt": _torch_file(source, key) for key in _TORCH_FILES if key in tree}
    if "optimizer" in tree:
        files |= _generator_files(source.generators_by_rank())
    return {**files, STATE_FILE: json_file(_without_our_best(json_object(state, "The Trainer's state")))}


def _without_our_best(state: dict[str, Any]) -> dict[str, Any]:
    """The stock Trainer cannot load that. At its next save it looks for the best step in its own output folder."""
    if (best := state.get("best_global_step")) and best != state.get("global_step"):
        log.warning(
            "The best model is that of step %.20s. Convert that too, to its checkpoint-N beside this one.",
            printable(str(best)),
        )
    return {**state, "best_model_checkpoint": None}


def _model_files(source: Source) -> Files:
    """Under the names that they have in memory, since the Trainer hands them straight to load_state_dict."""
    details, model = source.details(("model",)), source.tree["model"]
    weights = {name: value for name, value in model.items() if isinstance(value, TensorLeaf)}
    source.left_out += [f"model.{name}" for name in model.keys() - weights.keys()]
    if "adapters" in details:
        return adapter_files(weights, details, None, keep_folders=True)
    if source.partial:
        raise UsageError(f"The source is only part of a model ({source.partial}), which the Trainer cannot resume.")
    configs = {
        f"{key}.json": json_file(json_object(details[key], f"The recorded {key}"))
        for key in ("config", "generation_config")
        if key in details and f"{key}.json" not in source.small_files
    }
    return {**configs, "model.safetensors": safetensors_file(weights)}


def _torch_file(source: Source, key: str) -> Output:
    tree, role = source.tree[key], source.roles.get((key,))
    if role and role.details.get("masters"):
        tree = without(tree, [("state", name, MASTER) for name in tree["state"]])
        source.left_out.append("the fp32 masters")
    part = replace(source, tree=tree, roles={(): role} if role else {})
    return Output(sum(tensor.nbytes for _, tensor in tensors_in(tree)), partial(write_pt, part))


def _generator_files(by_rank: list[Any]) -> Files:
    is_alone = len(by_rank) == 1
    return {
        "rng_state.pth" if is_alone else f"rng_state_{rank}.pth": Output(0, partial(_write_generators, saved, is_alone))
        for rank, saved in enumerate(by_rank)
        if saved is not None
    }


def _write_generators(tagged: Any, is_alone: bool, append: Callable[[bytes], None], _: object) -> None:
    saved, numpy_generator = untagged(tagged), np.random.RandomState()
    numpy_generator.set_state(saved["numpy"])
    on_gpus = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in saved["cuda"]]
    states = {
        "python": saved["python"],
        "numpy": numpy_generator.get_state(),
        "cpu": torch.frombuffer(bytearray(saved["torch"]), dtype=torch.uint8),
    }
    if on_gpus:
        states["cuda"] = on_gpus[saved["cuda_device"]] if is_alone else on_gpus
    torch.save(states, buffer := io.BytesIO())
    append(buffer.getvalue())
