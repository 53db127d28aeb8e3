"""Reads a folder of accelerate's `save_state`, under the names that a live Accelerator has in a target."""

import re
from collections.abc import Collection
from typing import Any

from shardckpt.conversion.readers import huggingface
from shardckpt.conversion.readers.single_file import read_whole_file
from shardckpt.conversion.regions import Region
from shardckpt.conversion.source import Source
from shardckpt.conversion.tensors import FileTensor
from shardckpt.errors import DamagedError
from shardckpt.format.envelope import parsing
from shardckpt.frameworks.accelerate.hooks import HOOKS
from shardckpt.run.beside import files_below
from shardckpt.shards.lazy import read_box
from shardckpt.storage.location import Location

_GENERATORS = re.compile(r"random_states_(\d{1,6})\.pkl")
_KINDS = {
    "model": re.compile(r"(?:model|pytorch_model|pytorch_model_fsdp)(?:_(\d{1,4}))?\.(?:safetensors|bin)"),
    "optimizer": re.compile(r"optimizer(?:_(\d{1,4}))?\.bin"),
    "scheduler": re.compile(r"scheduler(?:_(\d{1,4}))?\.bin"),
    "data": re.compile(r"dl_state_dict(?:_(\d{1,4}))?\.bin"),
    "custom": re.compile(r"custom_checkpoint_(\d{1,4})\.pkl"),
}
_ITS_OTHER_FILES = re.compile(r"scaler\.pt|sampler(_\d+)?\.bin|latest|zero_to_\w+\.py|pytorch_model(_\d+)?/.*")
_USUALLY_TRAINED = ("unet", "transformer", "controlnet")
_LORA_OF_DIFFUSERS = "pytorch_lora_weights.safetensors"


def is_saved_state(names: Collection[str]) -> bool:
    return any(map(_GENERATORS.fullmatch, names))


def _key(kind: str, number: int) -> str:
    return f"{kind}_{number}" if number else kind


def read_models_of_hooks(folder: Location, names: list[str]) -> Source:
    """The scripts of diffusers put each model in a folder of its own. An average keeps the name of its folder."""
    source, count = Source("accelerate state", {}), 0
    inner = [name for name, entry in folder.list().items() if entry.is_folder]
    for name in sorted(inner, key=lambda name: (name not in _USUALLY_TRAINED, name)):
        files = (folder / name).names()
        if weights := huggingface.weights_among(folder / name, files):
            model = huggingface.read_model(folder / name, weights)
            huggingface.read_configs(folder / name, files, model.details(("model",)))
            key = name if name.endswith("_ema") else _key("model", count)
            source.tree[key], source.roles[key,] = model.tree["model"], model.roles["model",]
            count += key != name
    if not source.tree and _LORA_OF_DIFFUSERS in names:
        source.tree["model"] = huggingface.read_weights(folder / _LORA_OF_DIFFUSERS, source.details(("model",)))
    return source


def add_saved_state(source: Source, folder: Location, names: list[str]) -> None:
    for kind, pattern in _KINDS.items():
        files = {int(match[1] or 0): match[0] for match in map(pattern.fullmatch, names) if match}
        for position, (number, name) in enumerate(sorted(files.items())):
            # Its loaders are numbered with those that have no state, and ours without.
            if (key := _key(kind, position if kind == "data" else number)) not in source.tree:
                source.tree[key] = read_whole_file(Region.whole(folder / name)).tree
                source.files.append(name)

    files = {int(match[1]): match[0] for match in map(_GENERATORS.fullmatch, names) if match}
    if absent := set(range(len(files))) - files.keys():
        raise DamagedError(f"{folder} lacks random_states_{min(absent)}.pkl. Copy each machine's files into it.")
    states = [read_whole_file(Region.whole(folder / files[rank])).tree for rank in range(len(files))]
    with parsing(folder):
        by_rank = [_generators(state, rank, len(states)) for rank, state in enumerate(states)]
        source.for_a_resume["accelerator"] = {"step": states[0].get("step", 0), "loaders": []}
    source.files += files.values()
    source.ranks, source.generators, source.generators_by_rank = len(by_rank), by_rank[0], lambda: by_rank
    if of_hooks := _files_of_hooks(folder):
        source.for_a_resume[HOOKS] = of_hooks


def _generators(state: dict[str, Any], rank: int, ranks: int) -> dict[str, Any]:
    on_gpus = [read_box(each).numpy().tobytes() for each in state.get("torch_cuda_manual_seed", ())]
    return {
        "python": state["random_state"],
        "numpy": state["numpy_random_seed"],
        "torch": read_box(state["torch_manual_seed"]).numpy().tobytes(),
        "cuda": on_gpus,
        "cuda_device": rank % len(on_gpus) if on_gpus else 0,
        "job": (rank, ranks),
    }


def _files_of_hooks(folder: Location) -> dict[str, FileTensor]:
    patterns = (_GENERATORS, _ITS_OTHER_FILES, *_KINDS.values())
    others = [name for name in files_below(folder) if not any(each.fullmatch(name) for each in patterns)]
    regions = {name: Region.whole(folder / name) for name in sorted(others)}
    return {name: FileTensor(region, "uint8", (region.length,)) for name, region in regions.items()}
