"""What a target is made of: its live objects by path, and the names of their tensors."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn

from shardckpt.errors import UsageError
from shardckpt.format.values import CONTAINERS, SCALARS, Path, check_depth, children, rebuilt, replaced
from shardckpt.state import generators
from shardckpt.state.frameworks import fsdp1, questions
from shardckpt.state.frameworks.neutral import Engine, FlatOptimizer
from shardckpt.state.module_view import ModuleView
from shardckpt.text import dotted, shown

MODEL = "model"


def stateful(value: Any) -> Any:
    """The value's state_dict and load_state_dict, or None."""
    if isinstance(value, type):
        return None
    try:
        if callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None)):
            return value
    except KeyError:  # from a dict that shows its items as attributes
        return None
    return generators.as_stateful(value)


def plain_loader_problem(path: Path) -> str:
    return (
        f"{shown(path)} is a plain DataLoader, which cannot say where it is. Use shardckpt.DataLoader, or torchdata's "
        "StatefulDataLoader for an iterable dataset"
    )


def is_container(value: Any) -> bool:
    return type(value) in CONTAINERS


class Target:
    """`root` is the caller's target with engines and accelerators replaced by their entries."""

    def __init__(self, target: Any) -> None:
        self.given = target
        if isinstance(target, nn.Module) or questions.is_bundle(target):
            target = {MODEL: target}
        elif not isinstance(target, Mapping):
            raise UsageError(
                f"A target is a module, a DeepSpeed engine or a dict, not {type(target).__name__}. "
                'Put it in a dict: {"name": value}.'
            )
        self.engines: list[Engine] = []
        self.modules: dict[Path, ModuleView] = {}
        self.optimizers: dict[Path, Any] = {}
        self.root = self._expand(target if is_container(target) else dict(target), ())
        self._link_fsdp_optimizers()

    def _link_fsdp_optimizers(self) -> None:
        """Last, since only the modules tell which parameters an optimizer's shards are of."""
        units = [view.units for view in self.modules.values()]
        flat = {
            path: fsdp1.flat_optimizer(optimizer, units, path, questions.kind_of_optimizer(optimizer))
            for path, optimizer in self.optimizers.items()
            if fsdp1.steps_shards(optimizer)
        }
        if flat:
            self.optimizers.update(flat)
            self.root = replaced(self.root, flat)

    def _expand(self, node: Any, path: Path) -> Any:
        """Returns `node` itself unless something in it had to be replaced."""
        if questions.is_bundle(node):
            return self._expand({MODEL: node}, path)
        if isinstance(node, nn.Module):
            self.modules[path] = ModuleView(node)
        elif isinstance(node, FlatOptimizer) or _is_usual_optimizer(node):
            self.optimizers[path] = node = questions.bare_optimizer(node, path)
        elif isinstance(node, Engine):
            self.engines.append(node)
        elif is_container(node):
            check_depth(len(path), path)
            entries = _spread(node, path) if isinstance(node, dict) else node
            changes = {
                key: expanded
                for key, item in children(entries)
                if type(item) not in _NEVER_EXPANDED and (expanded := self._expand(item, (*path, key))) is not item
            }
            if changes:
                return rebuilt(entries, [(key, changes.get(key, item)) for key, item in children(entries)])
            return entries
        return node

    def show(self, path: Path, view: ModuleView) -> None:
        """Puts another view of the same module in the place of the one at `path`."""
        self.modules[path] = view
        for derived in ("named_tensors", "parameter_paths"):
            vars(self).pop(derived, None)

    @property
    def step(self) -> int | None:
        return self.engines[0].step if self.engines else None

    @property
    def changes_weights_early(self) -> bool:
        return any(engine.changes_weights_early for engine in self.engines)

    @property
    def is_capturable(self) -> bool:
        """Whether an optimizer is set up to have its step captured in a CUDA graph."""
        return any(group.get("capturable") for each in self.optimizers.values() for group in each.param_groups)

    @cached_property
    def named_tensors(self) -> list[tuple[Path, torch.Tensor]]:
        return list(self._named_tensors(self.root, ()))

    @cached_property
    def parameter_paths(self) -> dict[int, Path]:
        """By id. Of tied parameters, the one whose dotted path is the smallest."""
        paths: dict[int, Path] = {}
        for path, tensor in self.named_tensors:
            other = paths.setdefault(id(tensor), path)
            if other is not path and dotted(path) <= dotted(other):
                paths[id(tensor)] = path
        return paths

    def _named_tensors(self, node: Any, path: Path) -> Iterator[tuple[Path, torch.Tensor]]:
        if isinstance(node, nn.Module):
            yield from (((*path, name), tensor) for name, tensor in self.modules[path].tensors.items())
        elif isinstance(node, torch.Tensor):
            yield path, node
        elif is_container(node):
            for key, item in children(node):
                yield from self._named_tensors(item, (*path, key))

    def parameter_keys(self, groups: list[list[Any]]) -> list[list[str | int]]:
        """What an optimizer's state is stored under: a dotted path or, for a stranger to the target, a position."""
        keys: list[list[str | int]] = []
        count = 0
        for group in groups:
            paths = [self.parameter_paths.get(id(parameter)) for parameter in group]
            keys.append([count + at if path is None else dotted(path) for at, path in enumerate(paths)])
            count += len(group)
        if len({key for group in keys for key in group}) != len({id(p) for group in groups for p in group}):
            raise UsageError("Two parameters have the same dotted path in the target. Rename one of its keys.")
        return keys


_NEVER_EXPANDED = frozenset((*SCALARS, torch.Tensor, nn.Parameter))


def _is_usual_optimizer(node: Any) -> bool:
    """A wrapper that shows no groups is saved and loaded like any other object with a state dict."""
    return isinstance(node, torch.optim.Optimizer) and hasattr(node, "param_groups") and hasattr(node, "state")


def _spread(entries: dict[Any, Any], path: Path) -> dict[Any, Any]:
    """A lone engine or accelerator puts its entries beside the caller's. Several stay under their own keys."""
    candidates = [(key, value) for key, value in entries.items() if type(value) not in _NEVER_EXPANDED]
    for kind in questions.BUNDLES:
        found = [(key, value) for key, value in candidates if kind.matches(value)]
        if len(found) == 1:
            key, bundle = found[0]
            inner = kind.entries(bundle)
            same = [*inner.values(), bundle, *kind.aliases(bundle)]
            others = {name: value for name, value in entries.items() if name != key}
            if clashes := [name for name in inner if name in others and not any(others[name] is own for own in same)]:
                raise UsageError(
                    f"{shown((*path, key))} is saved as {', '.join(inner)}: rename your own {clashes[0]!r}."
                )
            kept = {
                name: value for name, value in others.items() if value is None or not any(value is own for own in same)
            }
            return _spread({**kept, **inner}, path)
    return entries
