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


def helper_class(name: str, libraries: Collection[str]) -> Any:
    """The class of that name, if one of these packages has loaded it and its objects are only their attributes."""
    module, _, attribute = name.rpartition(".")
    if module.partition(".")[0] not in libraries:
        return None
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    if not isinstance(kind, type) or kind.__module__ != module:
        return None
    is_plain = not any(hook in vars(base) for base in kind.__mro__[:-1] for hook in _MORE_THAN_ATTRIBUTES)
    return kind if is_plain or issubclass(kind, enum.Enum) else None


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
        state = None if getattr(value, "__dict__", None) is value else attributes(value) or None
        return ForeignObject(name, (), state, list(value.items() if isinstance(value, dict) else value))
    is_record = isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type))
    if is_record or helper_class(name, libraries):
        return ForeignObject(name, (), attributes(value))
    return None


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
