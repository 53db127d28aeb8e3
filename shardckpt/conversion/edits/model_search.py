"""Finds the weights of a config's model among a source's tensors, inside any wrapper or layout."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

from shardckpt.conversion.edits.recorded_models import several_models
from shardckpt.conversion.edits.weights import model_path, optimizer_paths
from shardckpt.errors import UsageError
from shardckpt.format.trees import leaves, lookup, without
from shardckpt.format.values import Path, TensorLeaf
from shardckpt.frameworks.huggingface.pretrained import Blueprint, NoAnswer, classes_for
from shardckpt.frameworks.huggingface.weights import Fitted, fitted
from shardckpt.shards.joint import Weights
from shardckpt.state.pytorch import WRAPPER_NAMES
from shardckpt.text import dotted

_MOST_PLACES = 32
_PRIVATE_WRAPPERS = frozenset(name for name in WRAPPER_NAMES if name.startswith("_"))


class Found(NamedTuple):
    prefix: str
    fit: Fitted

    @property
    def rank(self) -> tuple[int, ...]:
        """The less, the better."""
        fit, extra = self.fit, len(self.fit.extra)
        return fit.faults, extra - len(fit.weights), extra, fit.conversions is not None, len(self.prefix)


class Inventory:
    """A tree's plain tensors outside optimizer state, by their dotted paths."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree = without(tree, optimizer_paths(tree))
        self.paths: dict[str, Path] = {}
        self._tensors: Weights = {}
        for path, leaf in leaves(tree):
            if isinstance(leaf, TensorLeaf):
                name = ".".join(part for part in dotted(path).split(".") if part not in _PRIVATE_WRAPPERS)
                if self._tensors.setdefault(name, leaf) is not leaf:
                    raise UsageError(f"Two tensors would both be named {name}. Pick one with --only.")
                self.paths[name] = path

    def under(self, prefix: str) -> Weights:
        return {name.removeprefix(prefix): leaf for name, leaf in self._tensors.items() if name.startswith(prefix)}

    def usual_prefix(self) -> str:
        """Where a model is by custom."""
        path: Path = ()
        while step := model_path(lookup(self._tree, path)):
            path += step
            if any(isinstance(leaf, TensorLeaf) for leaf in lookup(self._tree, path).values()):
                break
        return self.past_wrappers(dotted((*path, "")))

    def past_wrappers(self, prefix: str) -> str:
        while (names := self.under(prefix)) and all(name.startswith("module.") for name in names):
            prefix += "module."
        return prefix

    def places(self, scope: str) -> list[str]:
        """The prefixes with the most data, as a model is a large part of any checkpoint."""
        sizes: Counter[str] = Counter()
        for name, leaf in self.under(scope).items():
            parts = name.split(".")
            for end in range(len(parts)):
                sizes[scope + dotted((*parts[:end], ""))] += prod(leaf.shape)
        return [prefix for prefix, _ in sizes.most_common(_MOST_PLACES)]


def named_class(config: dict[str, Any]) -> str | None:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else None


def other_blueprints(config: dict[str, Any], tensors: int, dtype: str | None = None) -> Iterator[Blueprint]:
    """Of the classes for the config's type of model, but for the one that it names."""
    for name in classes_for(config):
        if name != named_class(config):
            with suppress(NoAnswer):
                yield Blueprint(name, config, tensors, dtype)


class Search:
    """`scope` is the prefix under which the config was saved with its model, if it was."""

    def __init__(self, inventory: Inventory, scope: str | None, is_as_in_files: bool) -> None:
        self._inventory, self._scope, self._is_as_in_files = inventory, scope, is_as_in_files
        self._usual = inventory.usual_prefix() if scope is None else inventory.past_wrappers(scope)

    def best(self, config: dict[str, Any], dtype: str | None) -> Found:
        """A config is often that of the base model, so another head is taken if it fits exactly."""
        name, tensors = named_class(config), len(self._inventory.paths)
        found = [self._best_for(Blueprint(name, config, tensors, dtype))] if name else []
        if not found or (found[0].fit.faults and self._scope is None):
            others = map(self._best_for, other_blueprints(config, tensors, dtype))
            found += [each for each in others if not name or self._is_exact(each, found[0])]
        if not found:
            raise NoAnswer("the config names no class, and transformers has none for its model_type")
        return min(found, key=lambda each: each.rank)

    def _is_exact(self, other: Found, named: Found) -> bool:
        fit = other.fit
        return not fit.faults and all(map(fit.blueprint.ignores, fit.extra)) and other.rank[1] <= named.rank[1]

    def _at(self, prefix: str, blueprint: Blueprint) -> Found:
        return Found(prefix, fitted(blueprint, self._inventory.under(prefix), self._is_as_in_files))

    def _taken(self, found: Found) -> set[str]:
        return {found.prefix + name for name in self._inventory.under(found.prefix).keys() - set(found.fit.extra)}

    def _best_for(self, blueprint: Blueprint) -> Found:
        usual = self._at(self._usual, blueprint)
        if not usual.fit.faults and (self._scope is not None or not usual.fit.extra):
            return usual
        found = [usual, *(self._at(prefix, blueprint) for prefix in self._inventory.places(self._scope or ""))]
        whole = sorted((each for each in found if not each.fit.faults), key=lambda each: each.rank)
        if not usual.fit.faults:  # the same weights, with as little around them as can be
            return next(each for each in whole if self._taken(each) == self._taken(usual))
        return self._only_one_of(whole) if whole else min(found, key=lambda each: each.rank)

    def _only_one_of(self, whole: list[Found]) -> Found:
        """Takes the places that have all weights, the best first. Those inside the usual place go before others."""
        whole = [each for each in whole if each.prefix.startswith(self._usual)] or whole
        _refuse_rivals([each.prefix for each in whole])
        return whole[0]


def _refuse_rivals(prefixes: list[str]) -> None:
    """A whole model that lies neither inside the first one nor around it is another model."""
    first = prefixes[0]
    if rivals := [prefix for prefix in prefixes if not prefix.startswith(first) and not first.startswith(prefix)]:
        outermost = [prefix for prefix in rivals if not any(prefix.startswith(x) for x in rivals if x != prefix)]
        raise several_models([first, *outermost])
