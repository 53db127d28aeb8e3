"""The type of every argument of the public calls, checked before anything else happens.

A name means the same in every call, so one table serves all. What a value has to be beyond that, such as a label's
characters, is checked where it is parsed.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from functools import wraps
from numbers import Integral, Real
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from shardckpt.errors import UsageError
from shardckpt.format import limits
from shardckpt.storage.location import Location
from shardckpt.storage.node_local import NodeLocal
from shardckpt.storage.urls import with_options

P = ParamSpec("P")
R = TypeVar("R")


class _Kind(NamedTuple):
    description: str
    fits: Callable[[Any], bool]

    def or_none(self) -> "_Kind":
        return _Kind(self.description, lambda value: value is None or self.fits(value))


def _instance(description: str, *types: Any) -> _Kind:
    return _Kind(description, lambda value: isinstance(value, types))


def _whole_number(least: int) -> _Kind:
    allowed = range(least, limits.STEPS.stop)
    return _Kind(
        f"a whole number of {least} or more", lambda value: _is_number(value, Integral) and int(value) in allowed
    )


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _list_of(description: str, *types: Any, alone: bool = True) -> _Kind:
    """With `alone`, one text may stand in the place of the list."""

    def fits(value: Any) -> bool:
        if isinstance(value, str | bytes):
            return alone and isinstance(value, str)
        return (
            isinstance(value, Iterable) and getattr(value, "ndim", 1) == 1 and all(isinstance(x, types) for x in value)
        )

    return _Kind(description, fits)


def _is_timeout(value: Any) -> bool:
    return value > timedelta() if isinstance(value, timedelta) else _is_number(value, Real) and value > 0


def _is_interval(value: Any) -> bool:
    return isinstance(value, str | timedelta) or _whole_number(1).fits(value)


def _is_step(value: Any) -> bool:
    """Only `diff` takes a pair."""
    several = value if isinstance(value, tuple | list) and len(value) == 2 else [value]
    return all(each is None or isinstance(each, str) or hasattr(each, "__index__") for each in several)


def _is_group(value: Any) -> bool:
    # To a rank that is not in it, new_group() gives a negative number.
    return any(kind.__name__ == "ProcessGroup" for kind in type(value).__mro__) or (type(value) is int and value < 0)


def _are_storage_options(value: Any) -> bool:
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        return False
    by_url = ["://" in key and isinstance(each, Mapping) for key, each in value.items()]
    return all(by_url) or not any("://" in key for key in value)


def _is_renaming(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(path, str) and path for path in (*value, *value.values()))


_PATHS = (str, os.PathLike, Location, NodeLocal)
_PATH = _instance("a path or a URL", *_PATHS)
_PLACES, _SPARE_PLACES = ("dir", "src", "dst", "a", "b"), ("base", "config", "fallback", "local", "reuse_from")
_FLAG = _instance("True or False", Integral, np.bool_).or_none()
_FLAGS = (
    *("alone", "async_save", "check_first", "check_space", "compress", "damaged", "dry_run", "export", "force"),
    *("merge_lora", "overlap", "reuse", "shuffle", "salvage", "skip_damaged", "strict", "trainable_only", "verify"),
)
_KEYS = _list_of('a list of dotted paths, such as ["model"]', str, int, tuple).or_none()
_DOTTED = _list_of('a list of dotted paths in the target, such as ["model.embed.weight"]', str).or_none()

_KINDS: dict[str, _Kind] = {
    **dict.fromkeys(_FLAGS, _FLAG),
    **dict.fromkeys(_PLACES, _PATH),
    **dict.fromkeys(_SPARE_PLACES, _PATH.or_none()),
    **dict.fromkeys(("adapter", "to"), _instance("a name", str).or_none()),
    **dict.fromkeys(("keep", "keep_every"), _whole_number(1).or_none()),
    **dict.fromkeys(("device_budget", "memory_budget", "rank", "until"), _whole_number(0).or_none()),
    **dict.fromkeys(("keys", "only"), _KEYS),
    **dict.fromkeys(("resize", "skip"), _DOTTED),
    "batch_size": _whole_number(1).or_none(),
    "seed": _Kind("a whole number", lambda value: hasattr(value, "__index__")).or_none(),
    "signals": _list_of("a list of signals", int, alone=False),
    "deadline": _instance(
        'a datetime, a Unix time or a duration, such as "4h"', Real, str, timedelta, datetime
    ).or_none(),
    **dict.fromkeys(
        ("every", "local_every"), _Kind('a number of steps, a duration such as "10min", or "auto"', _is_interval)
    ),
    "group": _Kind("a process group", _is_group).or_none(),
    "keep_best": _instance('like {"min:loss": 2} or {"max:accuracy": 1}', str, Mapping).or_none(),
    "label": _instance("a name", str),
    "metrics": _instance('a dict of numbers, such as {"loss": 0.5}', Mapping).or_none(),
    "pin": _instance("True, False or a label", Integral, np.bool_, str).or_none(),
    "progress": _Kind("a function of (bytes done, bytes in all)", callable).or_none(),
    "rename": _Kind('a dict of dotted paths, such as {"model.saved": "model.live"}', _is_renaming).or_none(),
    "save_options": _instance("a dict of the options of save", Mapping).or_none(),
    "sources": _list_of("a list of two or more paths", *_PATHS, alone=False),
    "step": _Kind("a number or a selector", _is_step),
    "storage_options": _Kind("a dict of fsspec's options, or of such dicts by URL", _are_storage_options).or_none(),
    "timeout": _Kind("a positive number of seconds", _is_timeout).or_none(),
    "wait_for_space": _Kind(
        "a number of seconds", lambda value: isinstance(value, Real) and not value < 0 and value == value
    ),
}


def checked(arguments: Mapping[str, Any]) -> Any:
    """The same arguments, with lists in the place of iterators, and Python's scalars in the place of NumPy's.

    Each URL among them carries the `storage_options` from here on.
    """
    found = {name: _checked(name, value) for name, value in arguments.items()}
    if options := found.get("storage_options"):
        found.update({name: with_options(found[name], options) for name in found.keys() & {*_PLACES, *_SPARE_PLACES}})
        if "sources" in found:
            found["sources"] = [with_options(each, options) for each in found["sources"]]
    return found


def checked_save_options(save_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """An integration checks them as it is made, and not only at its first save."""
    return dict(checked(_checked("save_options", save_options) or {}))


def _checked(name: str, value: Any) -> Any:
    if (kind := _KINDS.get(name)) is None:  # a target, a dtype and a device are for torch to judge
        return value
    if isinstance(value, Iterator) and name in ("keys", "only", "resize", "signals", "skip", "sources"):
        value = list(value)
    if not kind.fits(value):
        may_be_secret = name == "storage_options" or "://" in repr(value)
        given = f"this {type(value).__name__}" if may_be_secret else f"{value!r:.80}"
        raise UsageError(f"{name} is {kind.description}, not {given}.")
    if isinstance(value, np.ndarray):
        return value.tolist()
    return value.item() if isinstance(value, np.generic) else value


def checking(call: Callable[P, R]) -> Callable[P, R]:
    """For calls that no rank waits for. The others check once they are in their team, which hears of a refusal."""
    signature = inspect.signature(call)

    @wraps(call)
    def checked_call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError:
            return call(*args, **kwargs)  # for Python's own message
        return call(**checked(arguments))  # type: ignore[call-arg]

    return checked_call
