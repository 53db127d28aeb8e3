"""Rebuilds described objects from the live target's types, or else from plain classes. Nothing is imported."""

import copy
import dataclasses
import enum
from argparse import Namespace
from collections import deque, namedtuple
from collections.abc import Callable, Mapping
from functools import partial, reduce
from operator import or_
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from shardckpt.errors import MismatchError
from shardckpt.format.trees import ABSENT, CONTAINERS, children, lookup
from shardckpt.format.values import SCALARS, Path, Tagged, Tree
from shardckpt.state.framework import Frameworks
from shardckpt.state.values import objects
from shardckpt.state.values.leaves import ForeignObject, type_name, untag
from shardckpt.text import log, shown, some_of

_OTHER_DATA = (
    *(torch.Tensor, torch.dtype, torch.device, torch.Size, np.ndarray, np.generic, PurePath, Namespace),
    *(set, frozenset, complex, bytearray, range),
)
_CANNOT_REBUILD = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class _Unfit(Exception):
    """Says why a saved object cannot be rebuilt in its place."""


Recipe = Callable[[], Any]


class Reviver:
    """It gives a node its type, once the walk has done its parts. `check` tells beforehand whether it can.

    `unfit` is told of each live object that stays as it is, and `refused` of each saved one that has no class here.
    Without `refused`, as for `read`, no class is looked up, and such an object stays a ForeignObject.
    """

    def __init__(
        self,
        frameworks: Frameworks,
        unfit: Callable[[str], object] = lambda _: None,
        refused: Callable[[str], object] | None = None,
    ) -> None:
        self.frameworks, self._unfit, self._refused = frameworks, unfit, refused
        self._inert: list[str] = []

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
        names = {at: name for at, item in saved.items() if (name := _type_of(item))}
        examples = self._examples_in(live, names)
        shared = {name for name, example in examples.items() if not self._is_loaded_in_place(example)}
        return {
            at: examples[name] if name in shared else copy.deepcopy(examples[name])
            for at, name in names.items()
            if at >= len(live) and name in examples
        }

    def _examples_in(self, live: list[Any] | deque[Any], names: dict[int, str]) -> dict[str, Any]:
        """By the name of a saved type: a live item of that type, or else one in the place of a saved one."""
        by_type = {name: live[at] for at, name in names.items() if at < len(live)}
        by_type.update((type_name(item), item) for item in live)
        wanted = by_type.keys() & names.values()
        return {name: by_type[name] for name in wanted if objects.described(by_type[name], self.frameworks)}

    def _is_loaded_in_place(self, live: Any) -> bool:
        """Whether it holds something that rebuilding changes, and that two objects therefore cannot share."""
        if is_trained(live) or (not is_data(live) and self.frameworks.stateful(live)):
            return True
        found = None if is_data(live) else objects.described(live, self.frameworks)
        parts = (found.args, found.state, found.items) if found else (item for _, item in children(live))
        return any(map(self._is_loaded_in_place, parts))

    def check(self, saved: Tree, live: Any, path: Path) -> None:
        """For a node whose parts are yet to be read."""
        is_object = type(saved) is Tagged and saved.kind == "object"
        if is_object or (isinstance(saved, dict | list | tuple) and not is_data(live)):
            node = untag(saved, path)
            try:
                self._recipe(node, live)
            except _Unfit as why:
                if report := self._unfit if _has_a_type(live) else self._refused:
                    report(f"{shown(path)}: {why}")

    def typed(self, saved: Any, live: Any, path: Path) -> Any:
        if type(saved) is not ForeignObject and (is_data(live) or not isinstance(saved, dict | list | tuple)):
            return saved
        try:
            return self._recipe(saved, live)()
        except _Unfit:
            if _has_a_type(live):
                return live
            self._inert.append(f"{shown(path)} ({vars(saved)['type_name']})")
            return saved
        except _CANNOT_REBUILD as error:
            if self._refused is None:
                return saved
            raise MismatchError(f"{shown(path)} cannot be made from what was saved: {error!r}") from error

    def warn_of_inert_objects(self) -> None:
        if self._inert:
            log.warning("%s came back as ForeignObject, since `read` rebuilds no class.", some_of(self._inert))

    def _recipe(self, saved: Any, live: Any) -> Recipe:
        """It goes by names and lengths alone, so it gives the same answer before the reads as after them."""
        try:
            if type(saved) is not ForeignObject:
                recipe = self._from_bare_container(live, saved)
            elif _has_a_type(live):
                recipe = self._as_the_type_of(live, saved)
            elif type(live) is ForeignObject:
                return lambda: saved
            else:
                return self._without_a_type(saved)
        except _CANNOT_REBUILD:
            recipe = None
        found = shown([saved.type_name if type(saved) is ForeignObject else type(saved).__name__])
        if recipe is None and _has_a_type(live):
            raise _Unfit(f"a {type(live).__name__} cannot be made from the saved {found}")
        if recipe is None:
            raise _Unfit(f"the saved {found} does not fit its class as that is now")
        return recipe

    def _without_a_type(self, saved: ForeignObject) -> Recipe:
        name, state = saved.type_name, saved.state or {}
        if name in objects.DATES:
            return lambda: objects.DATES[name](*saved.args)
        if name == "types.SimpleNamespace":
            return lambda: with_attributes(SimpleNamespace(), state)

        kind = objects.imported_class(name) if self._refused and saved.args is not None else None
        if kind and (recipe := _as_imported_named_tuple(kind, saved)):
            return recipe
        if _names_its_fields(state):
            return lambda: _named_tuple(name.rpartition(".")[2], state["_fields"], saved.args)
        if kind and (recipe := _as_imported_class(kind, saved)):
            return recipe

        raise _Unfit(
            f"{shown([name])} in the checkpoint, which is no plain class that the program has imported. Put an object "
            "of that type in its place, or get its fields with read()"
        )

    def _as_the_type_of(self, live: Any, saved: ForeignObject) -> Recipe | None:
        name, state = saved.type_name, saved.state or {}
        if saved.args is None:  # a class or a function
            is_the_same = name == f"{getattr(live, '__module__', '')}.{getattr(live, '__qualname__', '')}"
            return _constant(live) if is_the_same else None
        if isinstance(live, enum.Enum):
            return _constant(_member(type(live), saved))
        if objects.is_named_tuple(live):
            fields = state["_fields"] if state else live._fields
            return _with_fields(live, dict(zip(fields, saved.args, strict=True)))
        if name in objects.DATES and type_name(live) in objects.DATES:
            return lambda: _in_the_zone_of(live, objects.DATES[name](*saved.args))
        if config := self.frameworks.config(live):
            (contents,) = saved.args
            return partial(config.rebuilt, live, contents)
        return self._with_saved_attributes(live, saved, state) if _are_attributes(state) else None

    def _with_saved_attributes(self, live: Any, saved: ForeignObject, state: dict[str, Any]) -> Recipe | None:
        """For an object that is its attributes, beside the scalar, the dict or the list that it may derive from."""
        kind: Any = type(live)
        if (plain := objects.plain_scalar(live)) is not None:
            (value,) = saved.args
            return lambda: with_attributes(type(plain).__new__(kind, value), state)

        is_described = objects.described(live, self.frameworks) is not None
        if saved.args != () or (saved.type_name != type_name(live) and not is_described):
            return None  # only its own code could rebuild it
        if isinstance(live, dict | list):
            items = dict if isinstance(live, dict) else list
            return lambda: with_attributes(with_items(copy.copy(live), items(saved.items)), state)
        if saved.items or self.frameworks.stateful(live) or not (hasattr(live, "__dict__") or is_described):
            return None  # it is more than its attributes
        return lambda: with_attributes(copy.copy(live), state)

    def _from_bare_container(self, live: Any, saved: Any) -> Recipe | None:
        """The writer had a dict or a list where the target now has an object."""
        is_dict = isinstance(saved, dict)
        if config := self.frameworks.config(live):
            return partial(config.rebuilt, live, saved)
        if isinstance(live, dict | list) and isinstance(live, dict) == is_dict:
            return lambda: with_items(copy.copy(live), saved)
        if objects.is_named_tuple(live):
            return _with_fields(live, saved if is_dict else dict(zip(live._fields, saved, strict=True)))
        if _are_attributes(saved) and (isinstance(live, SimpleNamespace) or dataclasses.is_dataclass(live)):
            return lambda: with_attributes(copy.copy(live), saved)
        return None


def _names_its_fields(state: Any) -> bool:
    """Whether it is the state of a saved named tuple."""
    return isinstance(state, dict) and state.keys() == {"_fields"}


def _as_imported_named_tuple(kind: type, saved: ForeignObject) -> Recipe | None:
    """None unless the class is a named tuple that still has the saved fields."""
    if not issubclass(kind, tuple):
        return None
    if _names_its_fields(saved.state):
        fits = getattr(kind, "_fields", None) == saved.state["_fields"]
    else:  # a pickle has no names for the fields
        fits = not saved.state and len(getattr(kind, "_fields", ())) == len(saved.args) > 0
    return (lambda: tuple.__new__(kind, saved.args)) if fits else None


def _as_imported_class(kind: type, saved: ForeignObject) -> Recipe | None:
    """For an enum, or a class whose objects are only their attributes. No constructor of such a class is run."""
    if issubclass(kind, enum.Enum):
        return _constant(_member(kind, saved))
    state = saved.state or {}
    if not objects.is_only_attributes(kind) or saved.args or saved.items or not _are_attributes(state):
        return None
    defaults = _defaults_of_new_fields(kind, state)
    return lambda: with_attributes(object.__new__(kind), {**{key: new() for key, new in defaults}, **state})


def _defaults_of_new_fields(kind: type, state: dict[str, Any]) -> list[tuple[str, Recipe]]:
    """For a dataclass that has gained fields since it was saved."""
    defaults: list[tuple[str, Recipe]] = []
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name in state:
            continue
        if field.default_factory is not dataclasses.MISSING:
            defaults.append((field.name, field.default_factory))
        elif field.default is not dataclasses.MISSING:
            defaults.append((field.name, _constant(field.default)))
        elif field.init:
            raise _Unfit(f"the saved {kind.__name__} lacks the field {field.name}, which has no default. Give it one")
    return defaults


def _has_a_type(live: Any) -> bool:
    return isinstance(live, Namespace) or not is_data(live)


def _constant(value: Any) -> Recipe:
    return lambda: value


def _are_attributes(state: Any) -> bool:
    return isinstance(state, dict) and all(isinstance(name, str) and not name.startswith("__") for name in state)


def _with_fields(named_tuple: Any, fields: dict[Any, Any]) -> Recipe | None:
    return partial(named_tuple._replace, **fields) if fields.keys() <= set(named_tuple._fields) else None


def _in_the_zone_of(live: Any, new: Any) -> Any:
    zone = getattr(live, "tzinfo", None)
    return new.astimezone(zone) if hasattr(new, "astimezone") and zone and str(zone) == str(new.tzinfo) else new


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
    """Of a new type. Pickle could not find that by its name, so it is told to make another.

    A program's own pickles therefore name this function, which has to stay where it is.
    """
    kind: Any = namedtuple(name if name.isidentifier() else "Fields", fields, rename=True)  # type: ignore[misc]
    recipe = {"__slots__": (), "__reduce__": lambda self: (_named_tuple, (name, fields, tuple(self)))}
    return type(kind.__name__, (kind,), recipe)(*values)


def _member(kind: Any, saved: ForeignObject) -> enum.Enum:
    """By its name, since values shift where members are numbered automatically. A pickle may have only the value."""
    name = saved.args[1] if saved.type_name == "builtins.getattr" else lookup(saved.state, ("_name_",))
    if not isinstance(name, str):
        return kind(*saved.args)
    parts = name.split("|") if issubclass(kind, enum.Flag) else [name]
    if gone := [part for part in parts if part not in kind.__members__]:
        if issubclass(kind, enum.IntFlag) and not any(map(str.isidentifier, gone)):  # bits that have no name
            return kind(*saved.args)
        raise _Unfit(f"{kind.__name__} has no member {shown(gone[:1])}, which was saved")
    return reduce(or_, (kind[part] for part in parts))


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
