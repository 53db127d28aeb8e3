"""Reads a model that each rank saved with torch.save as DTensors, which is verl's layout."""

import re
from collections import OrderedDict
from typing import Any, NamedTuple

from shardckpt.conversion.extras import model_extras
from shardckpt.conversion.readers import huggingface
from shardckpt.conversion.readers.companions import list_unread
from shardckpt.conversion.readers.pickle_values import fields_of, plain_shape
from shardckpt.conversion.readers.single_file import read_whole_file
from shardckpt.conversion.regions import Region
from shardckpt.conversion.source import Source
from shardckpt.conversion.tensors import Assembled, FileTensor
from shardckpt.errors import DamagedError, UnsupportedError
from shardckpt.format.boxes import Box, Shape
from shardckpt.format.envelope import parsing, typed
from shardckpt.format.trees import leaves, lookup
from shardckpt.format.values import Tagged
from shardckpt.shards.lazy import is_equal
from shardckpt.state.saved_trees import kind_of
from shardckpt.storage.location import Location
from shardckpt.text import log, shown, some_of

MODEL_FILE = re.compile(r"model_world_size_(\d{1,6})_rank_(\d{1,6})\.pt")
_CONFIGS = "huggingface"
_WAY_FORWARD = "Merge the ranks' files with the framework that wrote them, as `python -m verl.model_merger` does."


class _Part(NamedTuple):
    whole_shape: Shape
    local: FileTensor
    axis: int | None


def _is_part(node: Any) -> bool:
    is_subclass = type(node) is Tagged and kind_of(node).endswith("._rebuild_from_type_v2")
    return is_subclass and kind_of(lookup(node.value, ("args", 1))).endswith((".DTensor", ".ShardedTensor"))


def warn_of_parts(tree: Any, file: Location) -> None:
    if parts := [shown(path) for path, leaf in leaves(tree) if _is_part(leaf)]:
        advice = "Pass the folder that holds it." if MODEL_FILE.fullmatch(file.name) else _WAY_FORWARD
        log.warning("%s holds only one rank's part of %s. %s", file, some_of(parts, 3), advice)


def read_rank_files(folder: Location, names: list[str]) -> Source:
    files = _model_files(folder, names)
    states = [read_whole_file(Region.whole(folder / name)).tree for name in files]
    with parsing(folder):
        if odd := sorted({key for state in states for key in state.keys() ^ states[0].keys()}):
            raise UnsupportedError(f"Only some ranks have {some_of(odd, 3)}, so FSDP did not write it. {_WAY_FORWARD}")
        by_rank = {key: [state[key] for state in states] for key in states[0].keys()}
        weights = OrderedDict((key, _joined(key, copies)) for key, copies in by_rank.items())
    source = Source("verl checkpoint", {"model": weights})
    if drifted := [f"model.{key}" for key, copies in by_rank.items() if _differ(copies)]:
        log.warning("%s differed between the ranks. The first rank's copy is taken.", some_of(drifted, 3))
        source.left_out += [f"the other ranks' copies of {name}" for name in drifted]
    list_unread(source, folder, names, [*files, _CONFIGS])
    if _CONFIGS in names:
        _add_configs(source, folder / _CONFIGS)
    return source


def _model_files(folder: Location, names: list[str]) -> list[str]:
    """One for each rank, in their order."""
    sizes = {int(match[1]) for match in map(MODEL_FILE.fullmatch, names) if match}
    if len(sizes) > 1:
        raise DamagedError(
            f"{folder} has files of {some_of(sorted(sizes))} ranks, so it mixes saves. Remove the older."
        )
    files = [f"model_world_size_{size}_rank_{rank}.pt" for size in sizes for rank in range(size)]
    if missing := sorted(set(files) - set(names)):
        raise DamagedError(f"{folder} lacks {some_of(missing, 3)}. Copy each machine's files into this folder.")
    return files


def _add_configs(source: Source, folder: Location) -> None:
    names = sorted(folder.list())
    read = huggingface.read_configs(folder, names, source.details(("model",)))
    source.small_files = model_extras(folder, names)
    source.left_out += [f"{_CONFIGS}/{name}" for name in names if name not in (*read, *source.small_files)]


def _differ(copies: list[Any]) -> bool:
    tensors = [each for each in copies if isinstance(each, FileTensor)]
    return not all(is_equal(each, tensors[0]) for each in tensors[1:])


def _part(name: str, node: Tagged) -> _Part:
    _, kind, arguments, state = node.value["args"]
    if not kind_of(kind).endswith(".DTensor"):
        raise UnsupportedError(f"{shown([name])} is a ShardedTensor, which is not supported. {_WAY_FORWARD}")
    fields = state[1] if isinstance(state, tuple) else state
    *outer, inner = fields_of(fields["_spec"])["placements"]
    kinds = [kind_of(placement).rpartition(".")[2] for placement in (*outer, inner)]
    if set(kinds[:-1]) - {"Replicate"} or kinds[-1] not in ("Replicate", "Shard"):
        raise UnsupportedError(f"{shown([name])} is split as {some_of(kinds)}, and not by FSDP alone. {_WAY_FORWARD}")
    axis = fields_of(inner)["dim"] if kinds[-1] == "Shard" else None
    return _Part(plain_shape(arguments[2]), typed(fields["_local_tensor"], FileTensor), axis)


def _joined(name: str, by_rank: list[Any]) -> Any:
    """Only the mesh's last axis splits a tensor, so the first ranks hold its parts in order."""
    if not _is_part(by_rank[0]):
        return by_rank[0]
    shape, first, axis = _part(name, by_rank[0])
    if axis is None:
        return first
    boxes, offset = [], [0] * len(shape)
    for node in by_rank:
        if offset[axis] < shape[axis]:
            local = _part(name, node).local
            boxes.append((Box(tuple(offset), local.shape), local))
            offset[axis] += local.shape[axis]
    return Assembled(first.dtype, shape, boxes)
