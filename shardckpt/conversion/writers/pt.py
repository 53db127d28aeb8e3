"""Writes the zip layout of torch.save, one slab of a tensor at a time."""

import argparse
import io
import pickle
import zipfile
from collections import OrderedDict
from contextlib import closing
from typing import Any

import torch

from shardckpt.api.session import current_session
from shardckpt.conversion.dtype_names import STORAGE_DTYPES
from shardckpt.conversion.source import Source
from shardckpt.conversion.tensors import InMemory
from shardckpt.conversion.writers.output import Append
from shardckpt.errors import UnsupportedError
from shardckpt.format.boxes import row_major, whole
from shardckpt.format.manifest import MODULE, OPTIMIZER
from shardckpt.format.trees import ABSENT, leaves, lookup, map_leaves, replaced
from shardckpt.format.values import Path, Tagged, TensorLeaf
from shardckpt.host.tensors import bytes_of, torch_dtype
from shardckpt.host.workers import Progress
from shardckpt.shards.lazy import in_slabs, read_box
from shardckpt.state import pytorch
from shardckpt.state.saved_trees import attach_module_versions, is_optimizer_state, unowned_state
from shardckpt.state.values.leaves import untag
from shardckpt.text import shown

_STORAGE_CLASSES = {dtype: f"{name}Storage" for name, dtype in STORAGE_DTYPES.items()}
_RECORD_ALIGNMENT = 64  # lets torch.load(mmap=True) use the bytes where they lie
_FIXED_HEADER_BYTES = 30 + 4 + 20  # the local header, the padding field's own, and the zip64 field


class _Storage:
    def __init__(self, tensor: TensorLeaf) -> None:
        self.tensor = tensor


class _Tensor(_Storage):
    def __reduce__(self) -> Any:
        dtype, shape = self.tensor.dtype, self.tensor.shape
        arguments: tuple[Any, ...] = (
            _Storage(self.tensor),
            0,
            shape,
            row_major(tuple(max(size, 1) for size in shape)),
            False,
            OrderedDict(),
        )
        return pytorch.tensor_recipe(arguments, None if dtype in _STORAGE_CLASSES else torch_dtype(dtype))


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.storages: list[TensorLeaf] = []

    def persistent_id(self, value: Any) -> Any:
        if type(value) is _Storage:
            tensor = value.tensor
            if classic := _STORAGE_CLASSES.get(tensor.dtype):
                kind, count = getattr(torch, classic), whole(tensor.shape).volume
            else:
                kind, count = torch.UntypedStorage, tensor.nbytes
        elif isinstance(value, torch.TypedStorage):  # of a sparse or quantized tensor
            kind, count, data = pytorch.storage_contents(value)
            tensor = InMemory(data)
        else:
            return None
        self.storages.append(tensor)
        return "storage", kind, str(len(self.storages) - 1), "cpu", count


class _Appending(io.RawIOBase):
    def __init__(self, append: Append) -> None:
        self._append, self.written = append, 0

    def write(self, data: Any) -> int:
        self._append(data)
        self.written += len(data)
        return len(data)


def refuse_lost_hyperparameters(source: Source) -> None:
    """Lightning would build its module with a dict where that expects, say, a loss function or a dataclass."""
    root = ("hyper_parameters",)
    if lookup(source.tree, ("pytorch-lightning_version",)) is ABSENT:
        return
    modules = [at for at, role in source.roles.items() if role.kind == MODULE and at[:1] == root]
    lost = [at for at in modules if lookup(source.tree, at) is not ABSENT and source.kind != "torch file"]
    for at, leaf in leaves(lookup(source.tree, root), root):
        if type(leaf) is Tagged and leaf.kind == "object" and type(_harmless(leaf.value)) is dict:
            lost.append(at)
    if lost:
        raise UnsupportedError(
            f"{shown(lost[0])} was a module or another object, and would be a dict in this file, so "
            "load_from_checkpoint could not build the model from it. Give that the checkpoint itself, use --to "
            "state-dict, or pick the other keys with --only."
        )


def write_pt(source: Source, append: Append, progress: Progress) -> None:
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(_picklable(source))
    file = _Appending(append)
    slabs = in_slabs(pickler.storages, current_session().workspace.slots)
    with closing(slabs), zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), pickled.getvalue())
        archive.writestr(zipfile.ZipInfo("archive/byteorder"), "little")
        for number, tensor in enumerate(pickler.storages):
            info = zipfile.ZipInfo(f"archive/data/{number}")
            padding = -(file.written + _FIXED_HEADER_BYTES + len(info.filename)) % _RECORD_ALIGNMENT
            info.extra = b"FB" + padding.to_bytes(2, "little") + b"Z" * padding
            with archive.open(info, "w", force_zip64=True) as record:
                remaining = tensor.nbytes
                while remaining:
                    slab = next(slabs).out
                    remaining -= record.write(bytes_of(slab))
                    progress.advance(slab.nbytes)
        archive.writestr(zipfile.ZipInfo("archive/version"), "3\n")


def _picklable(source: Source) -> Any:
    optimizers = [path for path, role in source.roles.items() if role.kind == OPTIMIZER]
    tree = replaced(
        source.tree,
        {at: _by_position(saved) for at in optimizers if is_optimizer_state(saved := lookup(source.tree, at))},
    )
    tensors: dict[int, _Tensor] = {}

    def convert(leaf: Any, path: Path) -> Any:
        if isinstance(leaf, TensorLeaf):
            return tensors.setdefault(id(leaf), _Tensor(leaf))
        if type(leaf) is not Tagged:
            return leaf
        if leaf.kind == "object":
            return _harmless(leaf.value)
        if leaf.kind in ("sparse", "quantized", "ndarray"):
            leaf = Tagged(
                leaf.kind, map_leaves(leaf.value, lambda x, _: read_box(x.tensor) if type(x) is _Tensor else x)
            )
        return untag(leaf, path)

    tree = map_leaves(tree, convert, keys=True)
    attach_module_versions(tree, source.roles)
    return tree


def _harmless(described: Any) -> Any:
    """Writing the recipe again would hand torch.load the very code that was not run here. So it stays a dict."""
    if lookup(described, ("type_name",)) == "argparse.Namespace" and isinstance(described.get("state") or {}, dict):
        namespace = argparse.Namespace()
        vars(namespace).update(described.get("state") or {})
        return namespace
    return described


def _by_position(saved: dict[str, Any]) -> dict[str, Any]:
    """The form that Optimizer.load_state_dict takes."""
    positions: dict[Any, int] = {}
    groups = [
        {
            **group,
            "params": [positions.setdefault(key, len(positions)) for key in group["params"] if key not in positions],
        }
        for group in saved["param_groups"]
    ]
    state = {position: saved["state"][key] for key, position in positions.items() if key in saved["state"]}
    return {**saved, "state": state | unowned_state(saved), "param_groups": groups}
