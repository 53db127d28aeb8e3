"""Rebuilds described objects from the types that the live target has in their places. Nothing is imported."""

import copy
import dataclasses
import enum
from argparse import Namespace
from collections import deque, namedtuple
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from shardckpt.format.values import ABSENT, CONTAINERS, SCALARS, Path, Tree, children, rebuilt
from shardckpt.state import objects
from shardckpt.state.frameworks import omegaconf
from shardckpt.state.leaves import ForeignObject, is_record, is_saved_subclass, type_name
from shardckpt.state.target import stateful
from shardckpt.text import log, shown, some_of

_OTHER_DATA = (
    *(torch.Tensor, torch.dtype, torch.device, torch.Size, np.ndarray, np.generic, PurePath, Namespace),
    *(set, frozenset, complex, bytearray, range),
)
_CANNOT_REBUILD = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Reviver:
    """`note` is told of each live object that had to be left as it was."""

    def __init__(self, note: Callable[[str], object] = lambda _: None) -> None:
        self._note = note
        self._inert: list[str] = []
        self._libraries: Collection[str] = ()

    def knowing(self, libraries: Collection[str]) -> "Reviver":
        """One that also rebuilds the helper objects of these packages, where no live one is there."""
        other = copy.copy(self)
        other._libraries = libraries
        return other

    def revived(self, saved: Tree, live: Any, path: Path) -> Any:
        """`saved` has real tensors. `live` is what is in its place now, or ABSENT."""
        if type(saved) in SCALARS and stateful(live) is None:
            return saved
        if type(saved) is ForeignObject and not _is_the_state_of(live, saved):
            has_type = isinstance(live, Namespace) or not _is_data(live)
            return self._as_the_type_of(live, saved, path) if has_type else self._without_a_type(saved, path)
        if _is_trained(live) and isinstance(saved, torch.Tensor) and live.shape == saved.shape:
            with torch.no_grad():
                return live.copy_(saved)  # optimizers refer to it
        if not _is_data(live) and (source := stateful(live)) is not None and saved is not None:
            source.load_state_dict(self.revived(saved, template_for(source, saved), path))
            return live
        if type(saved) is Namespace and isinstance(live, Namespace):
            vars(saved).update(self._each_child(vars(saved), vars(live), path))
        if type(saved) not in CONTAINERS:
            return saved
        if not _is_data(live) and isinstance(saved, dict | list | tuple):
            return self._from_bare_container(live, saved, path)
        return self._each_child(saved, live, path)

    def warn_of_inert_objects(self) -> None:
        if self._inert:
            log.warning(
                "%s came back as ForeignObject, since no live object of the type was there to rebuild from.",
                some_of(self._inert),
            )

    def _each_child(self, saved: Any, live: Any, path: Path) -> Any:
        at_key = dict(children(live))
        if at_key and isinstance(live, list | deque):
            at_key.update(_like_the_others(saved, at_key))
        items = [(key, self.revived(item, at_key.get(key, ABSENT), (*path, key))) for key, item in children(saved)]
        if all(new is old for (_, new), (_, old) in zip(items, children(saved), strict=True)):
            return saved
        result = rebuilt(saved, items)
        if hasattr(saved, "__dict__"):
            vars(result).update(vars(saved))  # a state dict's module versions
        return result

    def _without_a_type(self, saved: ForeignObject, path: Path) -> Any:
        with suppress(*_CANNOT_REBUILD):
            if saved.type_name in objects.DATES:
                return objects.DATES[saved.type_name](*self._each_child(saved.args, ABSENT, path))
            if saved.type_name == "types.SimpleNamespace":
                return self._with_attributes(SimpleNamespace(), saved.state or {}, path)
            if helper := objects.helper_class(saved.type_name, self._libraries):
                if issubclass(helper, enum.Enum):
                    return _member(helper, saved)
                return self._with_attributes(object.__new__(helper), saved.state or {}, path)
            if isinstance(saved.state, dict) and saved.state.keys() == {"_fields"}:
                name, fields = saved.type_name.rpartition(".")[2], saved.state["_fields"]
                return _named_tuple(name, fields, self._each_child(saved.args, ABSENT, path))
        self._inert.append(f"{shown(path)} ({saved.type_name})")
        return saved

    def _as_the_type_of(self, live: Any, saved: ForeignObject, path: Path) -> Any:
        if (
            saved.args is None
            and saved.type_name == f"{getattr(live, '__module__', '')}.{getattr(live, '__qualname__', '')}"
        ):
            return live  # the same class or function
        try:
            return self._rebuilt(live, saved, path)
        except _CANNOT_REBUILD:
            return self._left(live, saved.type_name, path)

    def _rebuilt(self, live: Any, saved: ForeignObject, path: Path) -> Any:
        kind: Any = type(live)
        if isinstance(live, enum.Enum):
            return _member(kind, saved)
        if objects.is_named_tuple(live):
            names = saved.state["_fields"] if saved.state else live._fields
            fields = dict(zip(names, saved.args, strict=True))
            return live._replace(**self._each_child(fields, live._asdict(), path))
        if saved.type_name in objects.DATES and type_name(live) in objects.DATES:
            new = objects.DATES[saved.type_name](*self._each_child(saved.args, ABSENT, path))
            zone = getattr(live, "tzinfo", None)
            return new.astimezone(zone) if hasattr(new, "astimezone") and zone and str(zone) == str(new.tzinfo) else new
        if omegaconf.is_config(live):
            (contents,) = saved.args
            return omegaconf.config_like(live, self.revived(contents, omegaconf.contents(live), path))
        if (plain := objects.plain_scalar(live)) is not None:
            (value,) = saved.args
            return self._with_attributes(type(plain).__new__(kind, value), saved.state or {}, path, live)
        if saved.args != () or (saved.type_name != type_name(live) and not objects.described(live)):
            raise TypeError("only its own code could rebuild it")
        if isinstance(live, dict | list):
            new = self._with_items(live, dict(saved.items) if isinstance(live, dict) else saved.items, path)
        elif saved.items or stateful(live) is not None or not (hasattr(live, "__dict__") or objects.described(live)):
            raise TypeError("it is more than its attributes")
        else:
            new = copy.copy(live)
        return self._with_attributes(new, saved.state or {}, path, live)

    def _from_bare_container(self, live: Any, saved: Any, path: Path) -> Any:
        """The writer had a dict or a list where the target now has an object."""
        with suppress(*_CANNOT_REBUILD):
            if omegaconf.is_config(live):
                return omegaconf.config_like(live, self.revived(saved, omegaconf.contents(live), path))
            if isinstance(live, dict | list) and isinstance(live, dict) == isinstance(saved, dict):
                return self._with_items(live, saved, path)
            if objects.is_named_tuple(live):
                fields = saved if isinstance(saved, dict) else dict(zip(live._fields, saved, strict=True))
                return live._replace(**self._each_child(fields, live._asdict(), path))
            if isinstance(saved, dict) and (isinstance(live, SimpleNamespace) or dataclasses.is_dataclass(live)):
                return self._with_attributes(copy.copy(live), saved, path, live)
        return self._left(live, type(saved).__name__, path)

    def _with_items(self, live: Any, items: Any, path: Path) -> Any:
        new, items = copy.copy(live), self._each_child(items, live, path)
        new.clear()
        if isinstance(new, list):
            new.extend(items)
            return new
        try:
            new.update(items)  # which, unlike an assignment, does not run a subclass's __setitem__ a second time
        except Exception:  # Hugging Face's ModelOutput forbids it with a bare one
            for key, item in items.items():
                new[key] = item
        return new

    def _with_attributes(self, new: Any, state: dict[str, Any], path: Path, live: Any = None) -> Any:
        for name, value in self._each_child(dict(state.items()), objects.attributes(live), path).items():
            if not isinstance(name, str) or name.startswith("__"):
                raise ValueError("not the name of an attribute")
            if hasattr(new, "__dict__") and not hasattr(type(new), "__slots__"):
                vars(new)[name] = value
            else:
                object.__setattr__(new, name, value)
        return new

    def _left(self, live: Any, found: str, path: Path) -> Any:
        problem = f"{shown(path)}: left as it is, since a {type(live).__name__} cannot be made from the saved {found}"
        log.warning("%s.", problem)
        self._note(problem)
        return live


def _named_tuple(name: str, fields: Any, values: Any) -> Any:
    """Of a new type. Pickle could not find that by its name, so it is told to make another."""
    kind: Any = namedtuple(name if name.isidentifier() else "Fields", fields, rename=True)  # type: ignore[misc]
    recipe = {"__slots__": (), "__reduce__": lambda self: (_named_tuple, (name, fields, tuple(self)))}
    return type(kind.__name__, (kind,), recipe)(*values)


def _is_the_state_of(live: Any, saved: ForeignObject) -> bool:
    """Whether the live object's state_dict() returns an object of the saved type."""
    if _is_data(live) or saved.type_name == type_name(live) or (source := stateful(live)) is None:
        return False
    return type_name(present_state(source)) == saved.type_name


def _is_trained(live: Any) -> bool:
    return (
        isinstance(live, torch.nn.Parameter) or isinstance(live, torch.Tensor) and live.requires_grad and live.is_leaf
    )


def _like_the_others(saved: Any, live: dict[Any, Any]) -> dict[Any, Any]:
    """For each object that a sequence has gained, a live one of its type to rebuild it from."""
    described = {key: item.type_name for key, item in children(saved) if type(item) is ForeignObject}
    by_type = {name: live[key] for key, name in described.items() if key in live}
    by_type.update((type_name(item), item) for item in live.values())
    by_type = {name: by_type[name] for name in by_type.keys() & described.values() if objects.described(by_type[name])}
    shared = {name for name, item in by_type.items() if not _is_loaded_in_place(item)}
    return {
        key: by_type[name] if name in shared else copy.deepcopy(by_type[name])
        for key, name in described.items()
        if key not in live and name in by_type
    }


def _is_loaded_in_place(live: Any) -> bool:
    """Whether it holds something that rebuilding changes, and that two objects therefore cannot share."""
    if _is_trained(live) or (not _is_data(live) and stateful(live) is not None):
        return True
    found = None if _is_data(live) else objects.described(live)
    parts = (found.args, found.state, found.items) if found else (item for _, item in children(live))
    return any(map(_is_loaded_in_place, parts))


def _member(kind: Any, saved: ForeignObject) -> enum.Enum:
    if saved.type_name == "builtins.getattr":  # how some versions of Python pickle a member
        return kind[saved.args[1]]
    return kind(*saved.args) if saved.args else kind[saved.state["_name_"]]


def _is_data(live: Any) -> bool:
    """Whether the live value is of a kind that the saved one simply replaces."""
    kind = type(live)
    if live is ABSENT or kind in SCALARS or kind in CONTAINERS or kind is ForeignObject:
        return True
    return isinstance(live, _OTHER_DATA)


def template_for(source: Any, saved: Tree) -> Any:
    """The object's present state, where the saved one has anything that could stand for another object in it."""
    kinds = dict | list | tuple | ForeignObject
    inner = (isinstance(item, kinds) or is_saved_subclass(item) or is_record(item) for _, item in children(saved))
    if not (type(saved) is ForeignObject or is_record(saved) or any(inner)):
        return ABSENT
    return present_state(source)


def present_state(source: Any) -> Any:
    try:
        return source.state_dict()
    except Exception:  # some objects have no state before their first use
        return ABSENT
