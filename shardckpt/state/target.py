"""What a target is made of: its live objects by path, and the names of their tensors."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from shardckpt.errors import UsageError
from shardckpt.format.manifest import Use
from shardckpt.format.trees import is_plain, is_sequence
from shardckpt.format.values import SCALARS, Path, check_depth
from shardckpt.state.framework import Engine, Frameworks
from shardckpt.state.module_view import ModuleView
from shardckpt.state.optimizers.kinds import OptimizerKind
from shardckpt.state.optimizers.usual import UsualOptimizer, is_usual_optimizer
from shardckpt.state.values import objects
from shardckpt.text import dotted, shown

MODEL = "model"
_NEVER_SEARCHED = frozenset((*SCALARS, torch.Tensor, nn.Parameter))


def plain_loader_problem(path: Path) -> str:
    return (
        f"{shown(path)} is a plain DataLoader, which cannot say where it is. Use shardckpt.DataLoader, or torchdata's "
        "StatefulDataLoader for an iterable dataset"
    )


class Target:
    """Its branches are dicts, sequences and records alike. `entries` opens any of them."""

    def __init__(self, given: Any, frameworks: Frameworks) -> None:
        self.given, self.frameworks, self.tensors = given, frameworks, frameworks.tensors
        if isinstance(given, nn.Module) or frameworks.is_bundle(given):
            given = {MODEL: given}
        elif not isinstance(given, Mapping):
            raise UsageError(
                f"A target is a module, a DeepSpeed engine or a dict, not {type(given).__name__}. "
                'Put it in a dict: {"name": value}.'
            )
        self.root = given if objects.is_container(given) else dict(given)
        self.engines: list[Engine] = []
        self.accumulation_checks: list[Callable[[], bool]] = []  # one for each bundle
        self.modules: dict[Path, ModuleView] = {}
        self._optimizers: dict[Path, Any] = {}
        self._spread: dict[Path, dict[Any, Any]] = {}  # the entries of each branch that has a bundle, and of bundles
        self.bundle_places: dict[Path, Path] = {}  # from where each has its model to where the caller has it
        self._search(self.root, ())
        self.optimizers = {path: self._kind_of(each, path) for path, each in self._optimizers.items()}

    @property
    def keys(self) -> list[Any]:
        return list(self.entries(self.root, ()) or ())

    def keep_only(self, keys: Any) -> None:
        """The parameters of the other entries keep their names, and so get their optimizer state."""
        self.named_tensors  # noqa: B018 (cached now, while all entries are there)
        self._spread[()] = {key: entry for key, entry in (self.entries(self.root, ()) or {}).items() if key in keys}

    def entries(self, node: Any, path: Path) -> Mapping[Any, Any] | None:
        """What is in the branch at `path`, with engines and accelerators opened. None where it is no branch."""
        if self._spread and path in self._spread:
            return self._spread[path]
        return None if isinstance(node, OptimizerKind) else objects.entries_of(node, self.frameworks)

    def optimizer_at(self, node: Any, path: Path) -> OptimizerKind | None:
        return self.optimizers[path] if path in self.optimizers and self._optimizers[path] is node else None

    def is_bundle_at(self, node: Any, path: Path) -> bool:
        return path in self._spread and self.frameworks.is_bundle(node)

    def _search(self, node: Any, path: Path) -> None:
        entries: Mapping[Any, Any] | None = None
        if is_plain(node):
            return
        if self.frameworks.is_bundle(node):
            entries = self._spread[path] = self._with_bundles_opened({MODEL: node}, path)
            self.bundle_places[(*path, MODEL)] = path
        elif isinstance(node, nn.Module):
            self.modules[path] = ModuleView(node, self.frameworks)
        elif isinstance(node, OptimizerKind) or is_usual_optimizer(node):
            self._optimizers[path] = node
        elif isinstance(node, Engine):
            self.engines.append(node)
        elif (entries := objects.entries_of(node, self.frameworks)) and not is_sequence(node):
            if (opened := self._with_bundles_opened(entries, path)) is not entries:
                entries = self._spread[path] = opened
        if entries and not _NEVER_SEARCHED.issuperset(map(type, entries.values())):
            check_depth(len(path), path)
            for key, item in entries.items():
                if type(item) not in _NEVER_SEARCHED:
                    self._search(item, (*path, key))

    def _with_bundles_opened(self, entries: Any, path: Path) -> Any:
        """A lone engine or accelerator puts its entries beside the caller's. Several stay under their own keys."""
        candidates = [(key, value) for key, value in entries.items() if type(value) not in _NEVER_SEARCHED]
        for kind in self.frameworks.bundles:
            found = [(key, value) for key, value in candidates if kind.matches(value)]
            if len(found) == 1:
                key, bundle = found[0]
                inner = kind.entries(bundle)
                self.accumulation_checks.append(partial(kind.is_accumulating, bundle))
                covered = {id(each) for each in (*inner.values(), bundle, *kind.aliases(bundle)) if each is not None}
                own = {name: value for name, value in entries.items() if id(value) not in covered}
                if clashes := [name for name in inner if own.get(name) is not None]:
                    raise UsageError(
                        f"{shown((*path, key))} is saved as {', '.join(inner)}: rename your own {clashes[0]!r}."
                    )
                self.bundle_places[(*path, MODEL)] = (*path, key)
                return self._with_bundles_opened({**own, **inner}, path)
        return entries

    def _kind_of(self, optimizer: Any, path: Path) -> OptimizerKind:
        """Last, since only the modules tell which parameters an optimizer's shards are of."""
        stand_ins = [view.stand_ins for view in self.modules.values()]
        for framework in self.frameworks:
            if not isinstance(optimizer, OptimizerKind):
                optimizer = framework.optimizer(optimizer, stand_ins, path)
        return optimizer if isinstance(optimizer, OptimizerKind) else UsualOptimizer(optimizer)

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
    def accelerator(self) -> torch.device:
        """Where a new tensor goes that was saved from a GPU. "cuda" alone is GPU 0 for a rank that has not set one."""
        devices = dict.fromkeys(self.tensors.local(tensor).device for _, tensor in self.named_tensors)
        real = [device for device in devices if device.type != "meta"]
        usual = torch.device("cuda" if not real and torch.cuda.is_available() else "cpu")
        return next((device for device in real if device.type != "cpu"), usual)

    @cached_property
    def replica_groups(self) -> dict[int, int]:
        """By the id of each parameter that a framework keeps the same on several ranks."""
        owners = (*self.engines, *(wrapper for view in self.modules.values() for wrapper in view.wrappers))
        declared = (found for owner in owners for each in self.frameworks if (found := each.replicas(owner)))
        return {id(parameter): group for parameters, group in declared for parameter in parameters}

    @cached_property
    def named_tensors(self) -> list[tuple[Path, torch.Tensor]]:
        return list(self._named_tensors(self.root, ()))

    def use_of(self, name: str) -> Use | None:
        """Of the tensor at that dotted path. None where the target does not show it."""
        if any(name.startswith(dotted((*path, "state", ""))) for path in self.optimizers):
            return Use.OPTIMIZER_STATE
        return self._uses.get(name)

    @cached_property
    def _uses(self) -> dict[str, Use]:
        return {
            dotted((*path, name)): Use.WEIGHT if isinstance(tensor, nn.Parameter) else Use.BUFFER
            for path, view in self.modules.items()
            for name, tensor in view.tensors.items()
        }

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
        if isinstance(node, torch.Tensor):
            yield path, node
        elif path in self.modules:
            yield from [(path + (name,), tensor) for name, tensor in self.modules[path].tensors.items()]
        elif not is_plain(node):
            for key, item in (self.entries(node, path) or {}).items():
                if type(item) not in SCALARS:
                    yield from self._named_tensors(item, (*path, key))

    def parameter_keys(self, groups: list[list[Any]]) -> list[list[str | int]]:
        """What an optimizer's state is stored under: a dotted path, or the position of a parameter that has none."""
        keys: list[list[str | int]] = []
        count = 0
        for group in groups:
            paths = map(self.parameter_paths.get, map(id, group))
            keys.append([count + at if path is None else dotted(path) for at, path in enumerate(paths)])
            count += len(group)
        if len(set(chain(*keys))) != len(set(map(id, chain(*groups)))):
            raise UsageError("Two parameters have the same dotted path in the target. Rename one of its keys.")
        return keys
