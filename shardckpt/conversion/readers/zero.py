"""Reads a DeepSpeed checkpoint folder into the tree that saving the live engine would give."""

import re
from collections import OrderedDict
from collections.abc import Iterator
from itertools import accumulate
from math import prod
from typing import Any

from shardckpt.conversion.readers.pickle_values import fields_of, plain_shape
from shardckpt.conversion.readers.single_file import read_whole_file
from shardckpt.conversion.regions import Region
from shardckpt.conversion.source import Source, step_in
from shardckpt.conversion.tensors import Assembled, Derived, FileTensor, cast
from shardckpt.errors import DamagedError, UnsupportedError
from shardckpt.format.envelope import natural, parsing
from shardckpt.format.manifest import OPTIMIZER, TRAINABLE_ONLY, Role
from shardckpt.format.values import TensorLeaf
from shardckpt.state.capture import MASTER
from shardckpt.state.frameworks.deepspeed.engine_state import COUNTERS, HYSTERESIS, LOSS_SCALE_FIELDS
from shardckpt.storage.location import Location
from shardckpt.text import some_of

_OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_00_model_states\.pt")
_OTHER_PARALLELISM = re.compile(r".*mp_rank_(?!00_)\d+_.*|layer_.*|expp_rank.*|offloaded_tensors")
_BOOKKEEPING = (
    "module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments lr_scheduler "
    "sparse_tensor_module_names dp_world_size mp_world_size checkpoint_parallel_dimensions universal_checkpoint_info"
).split()
_MOST_RANKS = 1 << 20
_MOST_PADDING = 256
_Stretches = list[tuple[int, int, int]]  # (rank, start, count)


def is_tag_folder(names: Any) -> bool:
    return any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in names)


def read_zero(folder: Location) -> Source:
    names = list(folder.list())
    if other := sorted(filter(_OTHER_PARALLELISM.fullmatch, names)):
        raise UnsupportedError(
            f"{folder} was saved with tensor, pipeline or expert parallelism or NVMe offload ({some_of(other, 2)}), "
            "which is not supported."
        )
    model_files, optimizer_files = _by_rank(folder, names, _MODEL_FILE), _by_rank(folder, names, _OPTIMIZER_FILE)
    _require_ranks(folder, model_files, 1, "model_states")
    first = read_whole_file(Region.whole(model_files[0]))
    with parsing(folder):
        saved = first.tree
        source = Source(
            "DeepSpeed checkpoint", {"model": OrderedDict(saved["module"])}, step=step_in(saved, "global_steps")
        )
        source.details(("model",)).update(first.details(("module",)))
        engine = {name: saved[name] for name in COUNTERS if name in saved}
        if saved.get("param_shapes") or optimizer_files:
            ranks = natural(saved["dp_world_size"])
            _require_ranks(folder, optimizer_files, ranks, "optim_states")
            states = [_tree_of(optimizer_files[rank])["optimizer_state_dict"] for rank in range(ranks)]
            if "fp32_flat_groups" in states[0]:
                _require_ranks(folder, model_files, ranks, "model_states")
                _join_frozen(source, saved, [model_files[rank] for rank in range(1, ranks)])
            _join_optimizer(source, saved, states)
            if states[0].get("dynamic_loss_scale"):
                scaler = fields_of(states[0]["loss_scaler"])
                engine["loss_scale"] = {name: scaler[name] for name in (*LOSS_SCALE_FIELDS, HYSTERESIS)}
        elif saved.get("optimizer"):
            source.tree["optimizer"] = saved["optimizer"]
        if saved.get("lr_scheduler") is not None:
            source.tree["scheduler"] = saved["lr_scheduler"]
        source.tree["engine"] = engine
        own = {
            key: value for key, value in saved.items() if key not in (*_BOOKKEEPING, *COUNTERS) and value is not None
        }
        source.tree.update((f"client_{key}" if key in source.tree else key, value) for key, value in own.items())
    return source


def _tree_of(file: Location) -> Any:
    return read_whole_file(Region.whole(file)).tree


def _by_rank(folder: Location, names: list[str], pattern: re.Pattern[str]) -> dict[int, Location]:
    matches = list(filter(None, map(pattern.fullmatch, names)))
    files = {int(match[1] or 0): folder / match[0] for match in matches}
    if len(files) < len(matches):
        raise DamagedError(f"{folder} has two files for one rank, so it mixes two saves. Remove the older files.")
    return files


def _require_ranks(folder: Location, files: dict[int, Location], ranks: int, kind: str) -> None:
    if missing := [rank for rank in range(min(ranks, _MOST_RANKS)) if rank not in files]:
        raise DamagedError(
            f"{folder} lacks the {kind}.pt file of rank {some_of(missing)}. If the job ran on several machines "
            "without a shared disk, copy each machine's files into this folder."
        )


def _join_frozen(source: Source, saved: dict[str, Any], other_ranks: list[Location]) -> None:
    shapes = saved.get("frozen_param_shapes") or {}
    fragments = [tree["frozen_param_fragments"] for tree in (saved, *map(_tree_of, other_ranks))] if shapes else []
    for name, shape in shapes.items():
        flats = [(rank[name], 0, rank[name].shape[0]) for rank in fragments]
        source.tree["model"][name] = Assembled.from_flat(plain_shape(shape), flats)


def _join_optimizer(source: Source, saved: dict[str, Any], states: list[dict[str, Any]]) -> None:
    stage3 = "fp32_flat_groups" in states[0]
    inner = [state["optimizer_state_dict" if stage3 else "base_optimizer_state"] for state in states]
    if not isinstance(inner[0], dict):
        raise UnsupportedError("It was saved with elastic_checkpoint, which is not supported.")
    masters = [state["fp32_flat_groups" if stage3 else "single_partition_of_fp32_groups"] for state in states]
    flat_numbers = [(at, key) for at, group in enumerate(inner[0]["param_groups"]) for key in group["params"]]
    model, members, by_name = source.tree["model"], {}, {}
    for number, ((group, key), shapes) in enumerate(zip(flat_numbers, saved["param_shapes"], strict=True)):
        shapes = {name: plain_shape(shape) for name, shape in shapes.items()}
        flats = {MASTER: [rank[number] for rank in masters]}
        flats |= {name: [rank["state"][key][name] for rank in inner] for name in inner[0]["state"].get(key, ())}
        paddings = (states[0].get("param_alignment_paddings") or {number: None})[number]
        places = _stage3_places(shapes, len(states)) if stage3 else _flat_places(shapes, flats[MASTER], paddings)
        for (name, shape), stretches in zip(shapes.items(), places, strict=True):
            members[name] = group
            by_name[name] = {field: _field(field, shape, ranks, stretches) for field, ranks in flats.items()}
            if stage3:
                model[name] = cast(by_name[name][MASTER], model[name].dtype)
    _tie(source, saved)
    smallest: dict[int, str] = {}
    for name in sorted(model, reverse=True):
        smallest[id(model[name])] = f"model.{name}"
    keys = {name: smallest[id(model[name])] for name in model if name in by_name}  # in the model's own order
    source.tree["optimizer"] = {
        "state": {keys[name]: fields for name, fields in by_name.items()},
        "param_groups": [
            {**group, "params": [key for name, key in keys.items() if members[name] == at]}
            for at, group in enumerate(inner[0]["param_groups"])
        ],
    }
    source.roles[("optimizer",)] = Role(OPTIMIZER, {"masters": True})
    stage = states[0].get("zero_stage", 1)
    if (stage.value["args"][0] if hasattr(stage, "value") else stage) > 1 and saved.get(
        "frozen_param_shapes", {}
    ) is None:
        source.partial = TRAINABLE_ONLY  # exclude_frozen_parameters


def _tie(source: Source, saved: dict[str, Any]) -> None:
    model = source.tree["model"]
    for alias, name in dict(saved.get("shared_params") or {}).items():
        if name in model:
            model[alias] = model[name]
        else:  # frozen, and left out
            model.pop(alias, None)


def _field(name: str, shape: tuple[int, ...], ranks: list[Any], stretches: _Stretches) -> Any:
    first = ranks[0]
    if not isinstance(first, TensorLeaf):
        return first
    if name == "step" or not first.shape:
        return Derived(first.dtype, first)  # a copy of its own, or the parameters' steps would be tied
    return Assembled.from_flat(shape, [(ranks[rank], start, count) for rank, start, count in stretches or [(0, 0, 0)]])


def _stage3_places(shapes: dict[str, tuple[int, ...]], ranks: int) -> Iterator[_Stretches]:
    """Every rank has an equal, padded share of each parameter."""
    start = 0
    for shape in shapes.values():
        share = -(-prod(shape) // ranks)
        yield [(rank, start, share) for rank in range(ranks)]
        start += share


def _flat_places(shapes: dict[str, tuple[int, ...]], masters: list[FileTensor], paddings: Any) -> Iterator[_Stretches]:
    """The parameters follow each other in one buffer, which is cut into the ranks' partitions."""
    bounds = list(accumulate((master.shape[0] for master in masters), initial=0))
    start = 0
    for shape, padding in zip(shapes.values(), paddings or [0] * len(shapes), strict=True):
        stop = start + prod(shape)
        spans = (
            (rank, max(start, low), min(stop, high))
            for rank, (low, high) in enumerate(zip(bounds, bounds[1:], strict=False))
        )
        yield [(rank, low - bounds[rank], high - low) for rank, low, high in spans if low < high]
        start = stop + natural(padding)
    if abs(bounds[-1] - start) >= _MOST_PADDING * len(masters):
        raise ValueError("the partitions do not have the size of the parameters")
