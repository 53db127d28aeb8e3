"""Leaves of torch, NumPy and the standard library that the codec holds as Tagged values."""

import argparse
import pathlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from shardckpt.errors import DamagedError, UnsupportedError
from shardckpt.format.envelope import typed
from shardckpt.format.trees import ABSENT, leaves, lookup, map_leaves
from shardckpt.format.values import OMITTED, Path, Tagged, Tree
from shardckpt.state import pytorch
from shardckpt.state.tensors.kinds import TensorKinds, WrapperKind
from shardckpt.state.tensors.subclasses import PLAIN_TYPES
from shardckpt.text import shown

LOCAL_PART = "local"
BOXES = "boxes"
INLINE_ARRAY_BYTES = 4096
_NUMPY_DTYPE = re.compile(r"[<>|=]?[biufcSUmM][0-9]{1,9}(\[[0-9]{0,9}[a-zA-Z]{1,2}\])?")
_COMPRESSED_INDICES = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}
_PATHS = (pathlib.PosixPath, pathlib.WindowsPath)


@dataclass
class ForeignObject:
    """An object kept as data, whose class was never imported. `args` is None for the class itself."""

    type_name: str
    args: Any = None
    state: Any = None
    items: list[Any] = field(default_factory=list)


def torch_name(constant: torch.dtype | torch.layout) -> str:
    return str(constant).removeprefix("torch.")


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def tagged(value: Any, path: Path) -> Tagged | None:
    """A value other than a tensor in plain terms. Its parts may need tagging in turn. None where it has no tag."""
    if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        return _tagged_array(value, path)
    if isinstance(value, torch.dtype):
        return Tagged("dtype", torch_name(value))
    if isinstance(value, torch.device):
        return Tagged("device", str(value))
    if isinstance(value, torch.Size):
        return Tagged("size", tuple(value))
    if type(value) in _PATHS:
        return Tagged("path", str(value))
    if type(value) is argparse.Namespace:
        return Tagged("namespace", vars(value))
    if type(value) is ForeignObject:
        return Tagged("object", vars(value))
    return None


def _tagged_array(value: Any, path: Path) -> Tagged:
    if not _NUMPY_DTYPE.fullmatch(value.dtype.str):
        raise UnsupportedError(f"Cannot save {shown(path)}: NumPy's dtype {value.dtype} is not supported.")
    if isinstance(value, np.generic):
        return Tagged("npscalar", (value.dtype.str, value.tobytes() if value.dtype.itemsize else b""))
    if value.nbytes <= INLINE_ARRAY_BYTES:
        return Tagged("ndarray", (value.dtype.str, value.shape, value.tobytes()))
    data = np.require(value, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    return Tagged("ndarray", (value.dtype.str, value.shape, torch.from_numpy(data)))


def flattened(tensor: Any, kinds: TensorKinds) -> tuple[dict[str, torch.Tensor], Any]:
    """A subclass's inner tensors and its settings. For one that wraps this rank's part, those say how it is split."""
    if kind := kinds.wrapper(tensor):
        return {LOCAL_PART: kind.local_tensor(tensor)}, kind.split(tensor)
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def is_saved_subclass(saved: Tree) -> bool:
    return type(saved) is Tagged and saved.kind == "subclass"


def is_object(saved: Tree) -> bool:
    """Whether it is an ordinary object, whose fields may hold any value."""
    return type(saved) is Tagged and saved.kind in ("object", "namespace")


def holds_a_subclass(leaf: Tree) -> bool:
    if type(leaf) is not Tagged:
        return False
    return is_saved_subclass(leaf) or any(holds_a_subclass(inner) for _, inner in leaves(leaf.value))


def local_part_of(saved: Tree) -> Tree:
    """What a DTensor that was saved as one rank's own part wraps. ABSENT for any other value."""
    is_wrapper = is_saved_subclass(saved) and str(lookup(saved.value, ("type",))).endswith(".DTensor")
    return lookup(saved.value, ("tensors", LOCAL_PART)) if is_wrapper else ABSENT


def is_same_part(tensor: Any, kind: WrapperKind, saved: Tagged) -> bool:
    """Whether a saved part of a DTensor is the one that this rank has of `tensor`. Older checkpoints have no boxes."""
    context, boxes = (lookup(saved.value, (field,)) for field in ("context", BOXES))
    return context == kind.split(tensor) and (boxes is ABSENT or boxes == kind.boxes(tensor))


def tagged_tensor(tensor: Any, path: Path, kinds: TensorKinds) -> Tagged:
    """For one that is more than its elements."""
    layout = torch_name(tensor.layout)
    if hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested:
        inner, context = flattened(tensor, kinds)
        fields = {"type": type_name(tensor), "tensors": inner, "context": context}
        if kind := kinds.wrapper(tensor):
            fields[BOXES] = tuple(map(tuple, kind.boxes(tensor)))
        return Tagged("subclass", fields)
    if type(tensor) in PLAIN_TYPES:
        tensor = tensor.detach()
        if layout == "sparse_coo":
            return Tagged("sparse", (layout, tuple(tensor.shape), pytorch.coo_parts(tensor), tensor.is_coalesced()))
        if layout in _COMPRESSED_INDICES:
            parts = [getattr(tensor, part)() for part in (*_COMPRESSED_INDICES[layout], "values")]
            return Tagged("sparse", (layout, tuple(tensor.shape), parts, None))
        if tensor.dtype in (torch.qint8, torch.quint8, torch.qint32):
            if tensor.qscheme() == torch.per_tensor_affine:
                return Tagged("quantized", (tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point(), None))
            scheme = (tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis())
            return Tagged("quantized", (tensor.int_repr(), *scheme))
    nested = "nested " if tensor.is_nested else ""
    raise UnsupportedError(
        f"Cannot save {shown(path)}: a {nested}{type_name(tensor)} of {tensor.dtype} and layout {layout} is not "
        "supported. Convert it to a plain dense tensor."
    )


def numpy_dtype(name: str) -> np.dtype[Any]:
    if not _NUMPY_DTYPE.fullmatch(name):
        raise ValueError(f"{name!r} is no plain NumPy dtype")
    return np.dtype(name)


def _array(dtype: str, shape: tuple[int, ...], data: Any) -> Any:
    memory = bytearray(data) if isinstance(data, bytes) else data.cpu().numpy()
    return np.frombuffer(memory, numpy_dtype(dtype)).reshape(shape)


def _scalar(dtype: str, data: bytes) -> Any:
    return _array(dtype, (), data)[()] if data else numpy_dtype(dtype).type()


def _sparse(layout: str, shape: tuple[int, ...], parts: list[torch.Tensor], coalesced: bool | None) -> torch.Tensor:
    # Checked, because torch's kernels trust the indices.
    if layout == "sparse_coo":
        indices, values = parts
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)
    if layout not in _COMPRESSED_INDICES:
        raise ValueError("unknown layout")
    compressed, plain, values = parts
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=vars(torch)[layout], check_invariants=True
    )


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)  # getattr would import torch's lazy submodules by name
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"torch {torch.__version__} has no dtype {name}. Upgrade torch.")
    return dtype


def _namespace(fields: dict[str, Any]) -> argparse.Namespace:
    namespace = argparse.Namespace()
    vars(namespace).update(fields)
    return namespace


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "dtype": _dtype,
    "device": torch.device,
    "size": lambda value: torch.Size(typed(value, tuple)),
    "ndarray": lambda value: _array(*value),
    "npscalar": lambda value: _scalar(*value),
    "path": pathlib.Path,
    "namespace": _namespace,
    "sparse": lambda value: _sparse(*value),
    "quantized": lambda value: pytorch.quantized(*value),
    "subclass": lambda value: value,  # only a live tensor of that class can take it back
    "object": lambda value: ForeignObject(**value),
    OMITTED: lambda _: None,
    "per-rank": lambda _: None,
}


def untag(leaf: Any, path: Path) -> Any:
    if type(leaf) is not Tagged:
        return leaf
    try:
        return _BUILDERS[leaf.kind](leaf.value)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise DamagedError(f"The saved value of {shown(path)} is not a valid {leaf.kind}: {error}") from error


def untagged(tree: Any, path: Path = ()) -> Any:
    """Rebuilds every Tagged leaf and key of a tree whose tensors are real."""
    return map_leaves(tree, untag, path, keys=True)
