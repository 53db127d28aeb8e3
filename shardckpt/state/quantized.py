"""How quantized layers look in a state dict."""

import re
from collections.abc import Mapping
from typing import Any

from shardckpt.format.trees import branches, is_branch, is_plain
from shardckpt.host.tensors import FLOATS

_SCALE = re.compile(r"scale|absmax|\bSCB\b")


def quantized_names(entries: Mapping[Any, Any]) -> set[str]:
    """In a state dict, the codes and scales of quantized layers. They are all that such a layer has but its bias."""
    names = [name for name in entries if isinstance(name, str)]
    layers: set[str] = set()
    for name in names:
        layer, _, last = name.rpartition(".")
        dtype = dtype_name(entries[name])
        owner, is_state, _ = name.rpartition(".weight.")  # bitsandbytes names a weight's state after the weight
        if is_state and f"{owner}.weight" in entries:
            layers.update((layer, owner))
        elif last.endswith("zero_point") or _are_codes(last, dtype):
            layers.add(layer)
    return {name for name in names if name.rpartition(".")[0] in layers and name.rpartition(".")[2] != "bias"}


def names_that_keep_their_dtype(entries: Mapping[Any, Any]) -> set[str]:
    """In a cast, the parts of quantized layers. An fp8 tensor without scales stands for itself, and is cast."""
    quantized = quantized_names(entries)
    with_scales = scales_by_codes(entries) if quantized else {}
    layers = {
        name.rpartition(".")[0] for name in quantized if name in with_scales or not _is_plain(name, entries[name])
    }
    return {name for name in quantized if name.rpartition(".")[0] in layers}


def tensors_that_keep_their_dtype(node: Any) -> set[int]:
    """By id, in a whole saved tree. A part of it may have the codes and not their scales."""
    entries = {} if is_plain(node) else dict(branches(node))
    found = {id(entries[name]) for name in names_that_keep_their_dtype(entries)}
    return found.union(*(tensors_that_keep_their_dtype(item) for item in entries.values() if is_branch(item)))


def is_castable(dtype: str) -> bool:
    return dtype in FLOATS or dtype.startswith("float8")


def _is_plain(name: str, value: Any) -> bool:
    return is_castable(dtype_name(value)) and not name.endswith("zero_point") and ".weight." not in name


def scales_by_codes(entries: Mapping[Any, Any]) -> dict[str, list[str]]:
    """For each tensor of codes that has scales in its layer, their names."""
    by_layer: dict[str, list[str]] = {}
    for name in entries:
        if isinstance(name, str) and _SCALE.search(name):
            owner, is_state, _ = f".{name}".rpartition(".weight.")
            by_layer.setdefault(owner[1:] if is_state else name.rpartition(".")[0], []).append(name)
    found = {}
    for name in entries if by_layer else ():
        layer, _, last = str(name).rpartition(".")
        scales = [each for each in by_layer.get(layer, ()) if _SCALE.search(each[len(layer) :])]
        # bitsandbytes can pack its codes into any dtype, so only the scales' names tell them from plain floats.
        has_its_own = any(each.startswith(f"{name}.") for each in scales)
        if scales and name not in scales and (has_its_own or _are_codes(last, dtype_name(entries[name]))):
            found[name] = [each for each in scales if each.startswith(name)] or scales
    return found


def dtype_name(value: Any) -> str:
    """Of a live tensor or a saved one. Empty for any other value."""
    return str(getattr(value, "dtype", "")).removeprefix("torch.")


def _are_codes(last_name: str, dtype: str) -> bool:
    is_small_integer = dtype in ("int8", "uint8", "int16", "int32")
    return dtype.startswith(("float8", "float4")) or (is_small_integer and "weight" in last_name)
