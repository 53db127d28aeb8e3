"""Ordinary objects, described as data under the `object` tag: a type's name, arguments, attributes and items."""

import dataclasses
import datetime
import enum
import sys
from argparse import Namespace
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from shardckpt.format.trees import CONTAINERS, fields_of, is_sequence
from shardckpt.format.values import SCALARS, Tagged
from shardckpt.state.framework import Frameworks
from shardckpt.state.values.leaves import ForeignObject, type_name

DATES = {f"datetime.{name}": getattr(datetime, name) for name in ("date", "datetime", "time", "timedelta", "timezone")}
# The plain value inside an instance of a subclass, whatever that overrides.
SCALAR_BASES: dict[type, Any] = {str: str.__str__, int: int.__index__, float: float.__float__, bytes: memoryview}
_MORE_THAN_ATTRIBUTES = ("__new__", "__del__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_MOST_NAME_PARTS = 32  # of a module


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def plain_scalar(value: Any) -> Any:
    """None unless the value is of a subclass of a scalar type."""
    for base, plain in SCALAR_BASES.items():
        if isinstance(value, base):
            return base(plain(value))
    return None


def attributes(value: object) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", ()))
    if dataclasses.is_dataclass(value):  # which may have slots
        found.update((f.name, getattr(value, f.name)) for f in dataclasses.fields(value) if hasattr(value, f.name))
    return found


def libraries_of(optimizer: object) -> frozenset[str]:
    """The packages that an optimizer's own code is from. Some keep helper objects in their state, as GaLore does."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer)]
    packages = {kind.__module__.partition(".")[0] for each in (optimizer, *inner) for kind in type(each).__mro__}
    return frozenset(packages - {"torch"} - sys.stdlib_module_names)


def imported_class(name: str) -> Any:
    """The class of that name, where its module is imported already, and is neither torch's nor Python's own."""
    parts = name.split(".")
    if parts[0] == "torch" or parts[0] in sys.stdlib_module_names:
        return None
    if parts[0] == "__mp_main__":  # the main script, as a spawned process sees it
        parts[0] = "__main__"
    for end in range(min(len(parts) - 1, _MOST_NAME_PARTS), 0, -1):
        if (kind := sys.modules.get(".".join(parts[:end]))) is not None:
            module = vars(kind).get("__name__")
            for attribute in parts[end:]:
                kind = getattr(kind, "__dict__", {}).get(attribute)
            if isinstance(kind, type) and kind.__module__ == module:
                return kind
    return None


def is_only_attributes(kind: type) -> bool:
    """The pickling methods that a frozen dataclass with slots is given do nothing more than set its fields."""
    hooks = (vars(base)[name] for base in kind.__mro__[:-1] for name in _MORE_THAN_ATTRIBUTES if name in vars(base))
    return all(getattr(hook, "__module__", None) == "dataclasses" for hook in hooks)


def _is_a_helper(value: object, libraries: Collection[str]) -> bool:
    kind = type(value)
    is_theirs = kind.__module__.partition(".")[0] in libraries
    return is_theirs and imported_class(type_name(value)) is not None and is_only_attributes(kind)


def described(value: Any, frameworks: Frameworks, libraries: Collection[str] = ()) -> ForeignObject | None:
    """None for an object that may be more than its data."""
    name = type_name(value)
    if isinstance(value, enum.Enum):
        return ForeignObject(name, (value.value,) if type(value.value) in SCALARS else (), {"_name_": value.name})
    if is_named_tuple(value):
        return ForeignObject(name, tuple(value), {"_fields": tuple(value._fields)})
    if name in DATES:
        return ForeignObject(name, _with_fixed_offset(value).__reduce_ex__(4)[1])
    if config := frameworks.config(value):
        return ForeignObject(name, (config.contents(value),))
    if (plain := plain_scalar(value)) is not None:
        return ForeignObject(name, (plain,), attributes(value) or None)
    if isinstance(value, dict | list):
        return _described_container(name, value)
    is_record = isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type))
    if is_record or _is_a_helper(value, libraries):
        return ForeignObject(name, (), attributes(value))
    return None


def _described_container(name: str, value: dict[Any, Any] | list[Any]) -> ForeignObject:
    """For a subclass. Some dicts are their own `__dict__`, and so have no attributes beside their items."""
    state = None if getattr(value, "__dict__", None) is value else attributes(value)
    items = value.items() if isinstance(value, dict) else value
    return ForeignObject(name, (), state or None, list(items))


def is_container(value: object) -> bool:
    return type(value) in CONTAINERS


def entries_of(value: Any, frameworks: Frameworks) -> Mapping[Any, Any] | None:
    """What is in a live container or record, by the keys that the saved one has. None for any other value."""
    if is_container(value):
        return dict(enumerate(value)) if is_sequence(value) else value
    if type(value) is Namespace:
        return vars(value)
    may_be_a_record = isinstance(value, tuple | dict | SimpleNamespace) or dataclasses.is_dataclass(type(value))
    if not may_be_a_record or type(value) is ForeignObject or frameworks.stateful(value):
        return None
    description = described(value, frameworks)
    return fields_of(Tagged("object", vars(description))) if description else None


def _with_fixed_offset(value: Any) -> Any:
    """A zone's rules are code and files, so what is kept is its offset at that moment, under its name."""
    zone = getattr(value, "tzinfo", None)
    if zone is None or type(zone) is datetime.timezone or value.utcoffset() is None:
        return value
    return value.replace(tzinfo=datetime.timezone(value.utcoffset(), str(zone)))
