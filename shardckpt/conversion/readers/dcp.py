"""Reads a torch.distributed.checkpoint folder. Its metadata is a pickle, and is read as inertly as any other."""

import io
from typing import Any

from shardckpt.conversion.readers.pickle_graph import read_pickle
from shardckpt.conversion.readers.pickle_values import Unpickling, fields_of, plain_shape
from shardckpt.conversion.readers.single_file import read_whole_file
from shardckpt.conversion.regions import Region
from shardckpt.conversion.small_files import named_file, read_small
from shardckpt.conversion.source import Source
from shardckpt.conversion.tensors import Assembled
from shardckpt.errors import DamagedError, UnsupportedError
from shardckpt.format.boxes import Box, checked_shape
from shardckpt.format.envelope import parsing
from shardckpt.format.manifest import OPTIMIZER, Role, parse_dtype
from shardckpt.format.values import Path, check_depth
from shardckpt.state.saved_trees import dicts_in, is_optimizer_state
from shardckpt.storage.location import Location
from shardckpt.text import dotted

METADATA = ".metadata"


def read_dcp(folder: Location) -> Source:
    file = folder / METADATA
    with parsing(file):
        unpickling = Unpickling(_no_storage)
        metadata = fields_of(unpickling.tree(read_pickle(io.BytesIO(read_small(file)))))
        places = {}
        for index, place in metadata["storage_data"].items():
            fields = fields_of(unpickling.named_keys[index])
            offset = None if fields.get("offset") is None else plain_shape(fields["offset"])
            places[fields["fqn"], offset] = fields_of(place)

        def item(name: str, offset: Any) -> Any:
            place = places[name, offset]
            if place.get("transform_descriptors"):
                raise UnsupportedError("It uses stream extensions, which are not supported.")
            data = named_file(folder, place["relative_path"], file)
            if not data.stat():
                raise DamagedError(f"{data} is missing.")
            region = Region.whole(data).part(place["offset"], place["length"])
            if region.problem:
                raise DamagedError(region.problem)
            value = read_whole_file(region)
            return value.tree[name] if value.kind.startswith("safetensors") else value.tree

        root: dict[Any, Any] = {}
        for name, entry in metadata["state_dict_metadata"].items():
            fields = fields_of(entry)
            if fields and "chunks" in fields:
                boxes = [
                    Box(*(checked_shape(plain_shape(fields_of(c)[k])) for k in ("offsets", "sizes")))
                    for c in fields["chunks"]
                ]
                parts = [(box, item(name, box.offset)) for box in dict.fromkeys(boxes) if box.volume]
                value: Any = Assembled(
                    parse_dtype(fields_of(fields["properties"])[0].value), plain_shape(fields["size"]), parts
                )
            else:
                value = item(name, None)
            _insert(root, (metadata.get("planner_data") or {}).get(name, (name,)), value)
        source = Source("DCP checkpoint", _with_lists(root))
        _name_optimizer_state(source)
    return source


def _no_storage(_: object) -> Any:
    raise ValueError("the metadata refers to a storage")


def _insert(node: dict[Any, Any], path: Path, value: Any) -> None:
    check_depth(len(path), path)
    for key in path[:-1]:
        node = node.setdefault(key, _Branch())
    node[path[-1]] = value


class _Branch(dict[Any, Any]):
    """DCP turns a mapping's keys into text, so a branch with integer keys was a list."""


def _with_lists(node: dict[Any, Any]) -> Any:
    items = {key: _with_lists(child) if isinstance(child, _Branch) else child for key, child in node.items()}
    return [items[at] for at in range(len(items))] if items and items.keys() == set(range(len(items))) else items


def _name_optimizer_state(source: Source) -> None:
    """DCP keys an optimizer's state by names within the model, and a checkpoint by paths within the whole tree."""
    dicts = dict(dicts_in(source.tree))
    for path, optimizer in dicts.items():
        if not is_optimizer_state(optimizer):
            continue
        names = {key for group in optimizer["param_groups"] for key in group["params"]}
        models = [at for at, branch in dicts.items() if names <= branch.keys() and at[: len(path)] != path]
        if all(type(name) is int for name in names):
            optimizer["state"] = {int(key): fields for key, fields in optimizer["state"].items()}
        elif models:
            model = next((at for at in models if at[-1:] == ("model",)), models[0])
            optimizer["state"] = {dotted((*model, name)): fields for name, fields in optimizer["state"].items()}
            for group in optimizer["param_groups"]:
                group["params"] = [dotted((*model, name)) for name in group["params"]]
            source.roles[path] = Role(OPTIMIZER, {"masters": False})
