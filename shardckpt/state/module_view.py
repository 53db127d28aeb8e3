"""A module's state under names that are free of wrappers."""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import nn

from shardckpt.state import pytorch
from shardckpt.state.framework import Frameworks, StandIns


class ModuleView:
    """A name is ours, without wrappers. A key is what the module's own state dict has in its place."""

    _renaming: "tuple[ModuleView, Callable[[str], str]] | None" = None

    def __init__(self, module: nn.Module, frameworks: Frameworks) -> None:
        self.given = module
        self.stand_ins = next((found for each in frameworks if (found := each.stand_ins(module))), StandIns())
        self.wrappers: list[nn.Module] = []
        while child := pytorch.wrapped_child(module):
            self.wrappers.append(module)
            module = getattr(module, child)
        self.module = module
        self.tensors: dict[str, torch.Tensor] = {}
        self.parts: list[tuple[str, nn.Module]] = []  # every submodule and wrapper, with the prefix of its names
        self._key_prefixes: dict[str, str] = {}
        self._has_wrappers = False
        self.state_dict = self.stand_ins.during(self._survey)
        self.keys = self.by_plain_names(dict(zip(self.state_dict, self.state_dict, strict=True)))

    def _survey(self) -> dict[str, Any]:
        module = self.module
        stock = getattr(module.state_dict, "__func__", None) is nn.Module.state_dict
        # First, because FSDP2 puts its sharded parameters back in a state_dict hook.
        state_dict = module.state_dict(keep_vars=True) if stock else module.state_dict()
        self._walk(module, "", "")
        return state_dict

    def _walk(self, module: nn.Module, prefix: str, key_prefix: str) -> None:
        wrapped = pytorch.wrapped_child(module)
        if wrapped:
            self._has_wrappers = True
            self.wrappers.append(module)
        self.parts.append((prefix, module))
        self._key_prefixes[prefix] = key_prefix
        for name, tensor in pytorch.own_tensors(module):
            if tensor is not None:
                self.tensors[prefix + name] = tensor
        for name, child in pytorch.submodules(module).items():
            if child is None:
                continue
            if not wrapped:
                self._walk(child, f"{prefix}{name}.", f"{key_prefix}{name}.")
            elif name == wrapped:
                is_in_keys = name not in pytorch.NAMES_LEFT_OUT_OF_KEYS
                self._walk(child, prefix, f"{key_prefix}{name}." if is_in_keys else key_prefix)
            elif name not in pytorch.WRAPPER_NAMES:
                self._walk(child, f"{prefix}{name}.", f"{key_prefix}{name}.")

    @property
    def original(self) -> "ModuleView":
        return self._renaming[0] if self._renaming else self

    def renamed(self, rename: Callable[[str], str]) -> "ModuleView":
        """The same module under other names. `rename` is also given the names and prefixes of submodules."""
        view = copy(self)
        view.tensors = {rename(name): tensor for name, tensor in self.tensors.items()}
        view.keys = {rename(name): key for name, key in self.keys.items()}
        view._key_prefixes = {rename(prefix): key for prefix, key in self._key_prefixes.items()}
        view.parts = [(rename(prefix), part) for prefix, part in self.parts]
        view._renaming, view._has_wrappers = (self, rename), True
        return view

    def key_for(self, name: str) -> str:
        """Also for a name that the module does not have now."""
        if name in self.keys:
            return self.keys[name]
        end = len(name)
        while (end := name.rfind(".", 0, end)) > 0 and name[: end + 1] not in self._key_prefixes:
            pass
        return self._key_prefixes[name[: end + 1]] + name[end + 1 :]

    def without_wrappers(self, saved_name: str) -> str:
        """Takes out the name of any wrapper that the writer of a file had, wherever the module has no such child."""
        kept = ""
        for part in saved_name.split("."):
            if part not in pytorch.WRAPPER_NAMES or f"{kept}{part}." in self._key_prefixes:
                kept += f"{part}."
        return kept[:-1]

    def by_plain_names(self, by_key: dict[str, Any]) -> dict[str, Any]:
        return {self.plain_name(key): value for key, value in by_key.items()} if self._has_wrappers else by_key

    def plain_name(self, key: str) -> str:
        if not self._has_wrappers:
            return key
        if self._renaming:
            original, rename = self._renaming
            return rename(original.plain_name(key))
        kept = []
        module: Any = self.module
        for part in key.split("."):
            # Some wrappers take their own name out of the keys, and some leave it in.
            while module is not None and (wrapped := pytorch.wrapped_child(module)) and part != wrapped:
                module = getattr(module, wrapped)
            if module is None or not pytorch.wrapped_child(module):
                kept.append(part)
            module = None if module is None else pytorch.submodules(module).get(part)
        return ".".join(kept)

    def live(self, name: str) -> torch.Tensor | None:
        """The parameter or buffer, where the state dict's entry is that and no copy."""
        tensor, entry = self.tensors.get(name), self.state_dict[self.keys[name]]
        if tensor is entry or tensor is None:
            return tensor
        if not isinstance(entry, torch.Tensor) or (entry.shape, entry.dtype) != (tensor.shape, tensor.dtype):
            return None
        if type(entry) is not torch.Tensor or entry.is_meta:
            return tensor if type(entry) is type(tensor) or entry.is_meta else None
        if entry.layout is not torch.strided:
            return None
        return tensor if (entry.data_ptr(), entry.stride()) == (tensor.data_ptr(), tensor.stride()) else None
