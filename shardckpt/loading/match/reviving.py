"""Rebuilds described objects from the types that the live target has in their places. Nothing is imported."""

import copy
import dataclasses
import enum
from argparse import Namespace
from collections import deque, namedtuple
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from shardckpt.format.trees import ABSENT, CONTAINERS, children, lookup
from shardckpt.format.values import SCALARS, Path, Tagged, Tree
from shardckpt.state.framework import Frameworks
from shardckpt.state.values import objects
from shardckpt.state.values.leaves import ForeignObject, type_name
from shardckpt.text import log, shown, some_of

_OTHER_DATA = (
    *(torch.Tensor, torch.dtype, torch.device, torch.Size, np.ndarray, np.generic, PurePath, Namespace),
    *(set, frozenset, complex, bytearray, range),
)
_CANNOT_REBUILD = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Reviver:
    """It gives a node its type, once the walk has done its parts. `note` is told of each live object that stays."""

    def __init__(self, frameworks: Frameworks, note: Callable[[str], object] = lambda _: None) -> None:
        self.frameworks, self._note = frameworks, note
        self._inert: list[str] = []
        self._libraries: Collection[str] = ()

    def knowing(self, libraries: Collection[str]) -> "Reviver":
        """One that also rebuilds the helper objects of these packages, where no live one is there."""
        other = copy.copy(self)
        other._libraries = libraries
        return other

    def parts_of(self, live: Any) -> Any:
        """The parts of a live object, each where a saved object has its own."""
        if is_data(live):
            return ABSENT
        description = objects.described(live, self.frameworks)
        return vars(description) if description else {"state": objects.attributes(live)}

    def entries_in_place_of(self, live: Any, saved: Tree) -> Mapping[Any, Any]:
        """For a live object that is no branch by itself, where the saved one is."""
        if is_data(live):
            return {}
        contents = config.contents(live) if (config := self.frameworks.config(live)) else live
        if type(saved) is Tagged and lookup(saved.value, ("state",)) is not None:
            return objects.attributes(live)
        return dict(children(contents))

    def likes_for_gained(self, live: Any, saved: Mapping[Any, Tree]) -> dict[Any, Any]:
        """For each object that a sequence has gained, a live one of its type to rebuild it from."""
        if not isinstance(live, list | deque) or not live or len(saved) <= len(live):
            return {}
        names = {at: _type_of(item) for at, item in saved.items() if _type_of(item)}
        by_type = {name: live[at] for at, name in names.items() if at < len(live)}
        by_type.update((type_name(item), item) for item in live)
        usable = {name for name in by_type.keys() & names.values() if objects.described(by_type[name], self.frameworks)}
        shared = {name for name in usable if not self._is_loaded_in_place(by_type[name])}
        return {
            at: by_type[name] if name in shared else copy.deepcopy(by_type[name])
            for at, name in names.items()
            if at >= len(live) and name in usable
        }

    def _is_loaded_in_place(self, live: Any) -> bool:
        """Whether it holds something that rebuilding changes, and that two objects therefore cannot share."""
        if is_trained(live) or (not is_data(live) and self.frameworks.stateful(live)):
            return True
        found = None if is_data(live) else objects.described(live, self.frameworks)
        parts = (found.args, found.state, found.items) if found else (item for _, item in children(live))
        return any(map(self._is_loaded_in_place, parts))

    def typed(self, saved: Any, live: Any, path: Path) -> Any:
        if type(saved) is ForeignObject:
            has_type = isinstance(live, Namespace) or not is_data(live)
            return self._as_the_type_of(live, saved, path) if has_type else self._without_a_type(saved, path)
        if not is_data(live) and isinstance(saved, dict | list | tuple):
            return self._from_bare_container(live, saved, path)
        return saved

    def warn_of_inert_objects(self) -> None:
        if self._inert:
            log.warning(
                "%s came back as ForeignObject, since no live object of the type was there to rebuild from.",
                some_of(self._inert),
            )

    def _without_a_type(self, saved: ForeignObject, path: Path) -> Any:
        with suppress(*_CANNOT_REBUILD):
            if saved.type_name in objects.DATES:
                return objects.DATES[saved.type_name](*saved.args)
            if saved.type_name == "types.SimpleNamespace":
                return with_attributes(SimpleNamespace(), saved.state or {})
            if helper := objects.helper_class(saved.type_name, self._libraries):
                if issubclass(helper, enum.Enum):
                    return _member(helper, saved)
                return with_attributes(object.__new__(helper), saved.state or {})
            if isinstance(saved.state, dict) and saved.state.keys() == {"_fields"}:
                return _named_tuple(saved.type_name.rpartition(".")[2], saved.state["_fields"], saved.args)
        self._inert.append(f"{shown(path)} ({saved.type_name})")
        return saved

    def _as_the_type_of(self, live: Any, saved: ForeignObject, path: Path) -> Any:
        own_name = (
            f"{getattr(live, '__module__', '')}.{getattr(live, '__qualname__', '')}" if saved.args is None else ""
        )
        if saved.type_name == own_name:
            return live  # the same class or function
        try:
            return self._rebuilt(live, saved)
        except _CANNOT_REBUILD:
            return self._left(live, saved.type_name, path)

    def _rebuilt(self, live: Any, saved: ForeignObject) -> Any:
        kind: Any = type(live)
        if isinstance(live, enum.Enum):
            return _member(kind, saved)
        if objects.is_named_tuple(live):
            names = saved.state["_fields"] if saved.state else live._fields
            return live._replace(**dict(zip(names, saved.args, strict=True)))
        if saved.type_name in objects.DATES and type_name(live) in objects.DATES:
            new = objects.DATES[saved.type_name](*saved.args)
            zone = getattr(live, "tzinfo", None)
            return new.astimezone(zone) if hasattr(new, "astimezone") and zone and str(zone) == str(new.tzinfo) else new
        if config := self.frameworks.config(live):
            (contents,) = saved.args
            return config.rebuilt(live, contents)
        if (plain := objects.plain_scalar(live)) is not None:
            (value,) = saved.args
            return with_attributes(type(plain).__new__(kind, value), saved.state or {})
        is_described = objects.described(live, self.frameworks) is not None
        if saved.args != () or (saved.type_name != type_name(live) and not is_described):
            raise TypeError("only its own code could rebuild it")
        if isinstance(live, dict | list):
            new = with_items(copy.copy(live), dict(saved.items) if isinstance(live, dict) else saved.items)
        elif saved.items or self.frameworks.stateful(live) or not (hasattr(live, "__dict__") or is_described):
            raise TypeError("it is more than its attributes")
        else:
            new = copy.copy(live)
        return with_attributes(new, saved.state or {})

    def _from_bare_container(self, live: Any, saved: Any, path: Path) -> Any:
        """The writer had a dict or a list where the target now has an object."""
        with suppress(*_CANNOT_REBUILD):
            if config := self.frameworks.config(live):
                return config.rebuilt(live, saved)
            if isinstance(live, dict | list) and isinstance(live, dict) == isinstance(saved, dict):
                return with_items(copy.copy(live), saved)
            if objects.is_named_tuple(live):
                return live._replace(
                    **saved if isinstance(saved, dict) else dict(zip(live._fields, saved, strict=True))
                )
            if isinstance(saved, dict) and (isinstance(live, SimpleNamespace) or dataclasses.is_dataclass(live)):
                return with_attributes(copy.copy(live), saved)
        return self._left(live, type(saved).__name__, path)

    def _left(self, live: Any, found: str, path: Path) -> Any:
        problem = f"{shown(path)}: left as it is, since a {type(live).__name__} cannot be made from the saved {found}"
        log.warning("%s.", problem)
        self._note(problem)
        return live


def with_items(container: Any, items: Any) -> Any:
    """Gives a dict, a list or a deque these contents."""
    container.clear()
    if not isinstance(container, dict):
        container.extend(items)
        return container
    try:
        container.update(items)  # which, unlike an assignment, does not run a subclass's __setitem__ a second time
    except Exception:  # Hugging Face's ModelOutput forbids it with a bare one
        for key, item in items.items():
            container[key] = item
    return container


def with_attributes(new: Any, state: dict[str, Any]) -> Any:
    for name, value in state.items():
        if not isinstance(name, str) or name.startswith("__"):
            raise ValueError("not the name of an attribute")
        if hasattr(new, "__dict__") and not hasattr(type(new), "__slots__"):
            vars(new)[name] = value
        else:
            object.__setattr__(new, name, value)
    return new


def _type_of(saved: Tree) -> str | None:
    name = lookup(saved.value, ("type_name",)) if type(saved) is Tagged and saved.kind == "object" else None
    return name if type(name) is str else None


def _named_tuple(name: str, fields: Any, values: Any) -> Any:
    """Of a new type. Pickle could not find that by its name, so it is told to make another."""
    kind: Any = namedtuple(name if name.isidentifier() else "Fields", fields, rename=True)  # type: ignore[misc]
    recipe = {"__slots__": (), "__reduce__": lambda self: (_named_tuple, (name, fields, tuple(self)))}
    return type(kind.__name__, (kind,), recipe)(*values)


def _member(kind: Any, saved: ForeignObject) -> enum.Enum:
    if saved.type_name == "builtins.getattr":  # how some versions of Python pickle a member
        return kind[saved.args[1]]
    return kind(*saved.args) if saved.args else kind[saved.state["_name_"]]


def is_trained(live: Any) -> bool:
    """Whether it is a tensor that an optimizer may refer to."""
    return isinstance(live, torch.nn.Parameter) or (
        isinstance(live, torch.Tensor) and live.requires_grad and live.is_leaf
    )


def is_data(live: Any) -> bool:
    """Whether the live value is of a kind that the saved one simply replaces."""
    kind = type(live)
    if live is ABSENT or kind in SCALARS or kind in CONTAINERS or kind is ForeignObject:
        return True
    return isinstance(live, _OTHER_DATA)
