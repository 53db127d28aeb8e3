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
from shardckpt.format.boxes import Box, Shape, checked_shape
from shardckpt.format.envelope import parsing
from shardckpt.format.manifest import OPTIMIZER, Role, parse_dtype
from shardckpt.format.values import Path, Tree, check_depth
from shardckpt.state.saved_trees import dicts_in, is_optimizer_state
from shardckpt.storage.location import Location
from shardckpt.text import dotted

METADATA = ".metadata"


def read_dcp(folder: Location) -> Source:
    file = folder / METADATA
    with parsing(file):
        unpickling = Unpickling(_no_storage)
        metadata = fields_of(unpickling.tree(read_pickle(io.BytesIO(read_small(file)))))
        items = _Items(folder, metadata["storage_data"], unpickling.named_keys)
        root: dict[Any, Any] = {}
        for name, entry in metadata["state_dict_metadata"].items():
            fields = fields_of(entry)
            value = items.tensor(name, fields) if fields and "chunks" in fields else items.read(name, None)
            _insert(root, (metadata.get("planner_data") or {}).get(name, (name,)), value)
        source = Source("DCP checkpoint", _with_lists(root))
        _name_optimizer_state(source)
    return source


class _Items:
    """An item is a value or one box of a tensor. Each is a torch file of its own, inside one of the data files."""

    def __init__(self, folder: Location, storage_data: dict[str, Tree], named_keys: dict[str, Tree]) -> None:
        self._folder = folder
        self._places: dict[tuple[str, Shape | None], dict[str, Any]] = {}
        for index, place in storage_data.items():
            fields = fields_of(named_keys[index])
            offset = None if fields.get("offset") is None else plain_shape(fields["offset"])
            self._places[fields["fqn"], offset] = fields_of(place)

    def read(self, name: str, offset: Shape | None) -> Tree:
        place = self._places[name, offset]
        if place.get("transform_descriptors"):
            raise UnsupportedError("It uses stream extensions, which are not supported.")
        data = named_file(self._folder, place["relative_path"], self._folder / METADATA)
        if not data.stat():
            raise DamagedError(f"{data} is missing.")
        region = Region.whole(data).part(place["offset"], place["length"])
        if region.problem:
            raise DamagedError(region.problem)
        value = read_whole_file(region)
        return value.tree[name] if value.kind.startswith("safetensors") else value.tree

    def tensor(self, name: str, fields: dict[str, Tree]) -> Assembled:
        boxes = dict.fromkeys(map(_box_of, fields["chunks"]))
        parts = [(box, self.read(name, box.offset)) for box in boxes if box.volume]
        dtype = parse_dtype(fields_of(fields["properties"])[0].value)
        return Assembled(dtype, plain_shape(fields["size"]), parts)


def _box_of(chunk: Tree) -> Box:
    fields = fields_of(chunk)
    return Box(checked_shape(plain_shape(fields["offsets"])), checked_shape(plain_shape(fields["sizes"])))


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
            _put_under(model, optimizer)
            source.roles[path] = Role(OPTIMIZER, {"masters": False})


def _put_under(model: Path, optimizer: dict[str, Tree]) -> None:
    optimizer["state"] = {dotted((*model, name)): fields for name, fields in optimizer["state"].items()}
    for group in optimizer["param_groups"]:
        group["params"] = [dotted((*model, name)) for name in group["params"]]
