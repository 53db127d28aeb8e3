"""How quantized layers look in a state dict."""

import re
from collections.abc import Mapping
from typing import Any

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
        if scales and name not in scales and _are_codes(last, dtype_name(entries[name])):
            found[name] = [each for each in scales if each.startswith(name)] or scales
    return found


def dtype_name(value: Any) -> str:
    """Of a live tensor or a saved one. Empty for any other value."""
    return str(getattr(value, "dtype", "")).removeprefix("torch.")


def _are_codes(last_name: str, dtype: str) -> bool:
    is_small_integer = dtype in ("int8", "uint8", "int16", "int32")
    return dtype.startswith(("float8", "float4")) or (is_small_integer and "weight" in last_name)
