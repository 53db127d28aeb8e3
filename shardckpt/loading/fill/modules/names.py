"""A saved module under the names of the live one, and which submodules have a say in those."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from shardckpt.format.manifest import MODULE
from shardckpt.format.values import Path, Tree
from shardckpt.loading.hooks import ModuleState, hooks_of
from shardckpt.loading.plan.names import DottedPaths
from shardckpt.loading.plan.plan import LoadPlan
from shardckpt.state import pytorch
from shardckpt.state.module_view import ModuleView
from shardckpt.state.values.leaves import untagged
from shardckpt.text import dotted, shown, some_of


class _Submodules:
    def __init__(self, prefixes: Iterable[str]) -> None:
        self.prefixes = frozenset(prefixes)
        self._paths = DottedPaths(prefix[:-1] for prefix in self.prefixes)

    def __contains__(self, name: object) -> bool:
        """Whether the name is that of an entry of one of them."""
        return "" in self.prefixes or bool(self._paths and self._paths.holding(str(name).rpartition(".")[0]))


class SavedModule:
    def __init__(self, plan: LoadPlan, view: ModuleView, saved: dict[Any, Tree], path: Path) -> None:
        self._plan = plan
        self.view, self.path = view, path
        self._prefix = _wrapper_prefix(saved, view)
        state = ModuleState({name: saved[saved_name] for name, saved_name in self._names_in(saved).items()})
        for hooks in hooks_of(plan):
            state = hooks.module_state(plan, view, state, path)
        self.entries, self.optional = state
        self.transforming = _Submodules(self._find_transforming())
        # Under these prefixes, it is the module that says which names are missing or unexpected.
        forgiving = (at for at, part in view.parts if pytorch.may_forgive_names(part))
        self.adapting = _Submodules((*self.transforming.prefixes, *forgiving))

    def _names_in(self, saved: dict[Any, Tree]) -> dict[Any, Any]:
        """The saved name for each of ours. A converted file keeps the names that its writer's wrappers gave."""
        names = {}
        for saved_name in saved:
            name = saved_name.removeprefix(self._prefix) if isinstance(saved_name, str) else saved_name
            if name not in self.view.keys and isinstance(name, str):
                plain = self.view.without_wrappers(name)
                name = name if plain in saved or plain in names else plain
            names[name] = saved_name
        return names

    def _find_transforming(self) -> tuple[str, ...]:
        """The prefixes of the submodules that have to be given the saved values themselves."""
        view = self.view
        if pytorch.overrides_load_state_dict(view.module):
            return ("",)
        strange = {str(name).rpartition(".")[0] for name in self.entries.keys() - view.keys.keys()}
        odd = strange | {name.rpartition(".")[0] for name in view.keys.keys() - self.entries.keys()}
        return tuple(
            prefix
            for prefix, part in view.parts
            if pytorch.transforms_on_load(part)
            or (prefix[:-1] in odd and pytorch.adapts_old_names(part))
            or (prefix[:-1] in strange and pytorch.renames_old_names(part))
        )

    def nothing_matches(self) -> str:
        return (
            f"{shown(self.path)}: no name matches. The checkpoint has {some_of(self.entries, 3)}; "
            f"the target has {some_of(self.view.keys, 3)}"
        )

    def versions(self) -> dict[str, Any] | None:
        """The versions that the submodules had when they were saved, by the prefixes that they have now."""
        by_name = self._versions_by_live_name()
        prefixes = pytorch.module_versions(self.view.state_dict) or {}
        names = {key: dotted((*self.path, self.view.plain_name(key))).rstrip(".") for key in prefixes}
        found = {key: untagged(by_name[name]) for key, name in names.items() if name in by_name}
        return OrderedDict(found) if found else None

    def _versions_by_live_name(self) -> dict[str, Tree]:
        """With rename=, a submodule may come from any module of the checkpoint."""
        renaming = self._plan.renaming
        origin = renaming.origin(self.path)
        by_name = {}
        for path, role in self._plan.view.roles.items():
            versions = role.details.get("versions") if role.kind == MODULE else None
            if not isinstance(versions, dict) or not (path == origin or renaming.pairs):
                continue
            place = self.path if path == origin else path
            for name, version in versions.items():
                if path == origin:
                    name = f"{name}.".removeprefix(self._prefix).rstrip(".")
                saved_name = dotted((*place, self.view.without_wrappers(name))).rstrip(".")
                by_name[renaming.to_live(saved_name)] = version
        return by_name


def _wrapper_prefix(saved: dict[Any, Tree], view: ModuleView) -> str:
    """What wrappers around the writer's whole model put before every name."""
    prefix = ""
    while saved and all(isinstance(name, str) for name in saved):
        names = [name.removeprefix(prefix) for name in saved]
        first = names[0].partition(".")[0]
        if first not in pytorch.WRAPPER_NAMES or not view.keys.keys().isdisjoint(names):
            break
        if not all(name.startswith(f"{first}.") for name in names):
            break
        prefix += f"{first}."
    return prefix
