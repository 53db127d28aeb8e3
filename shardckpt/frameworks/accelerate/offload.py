"""Layers that accelerate has offloaded. Their tensors are on the meta device, and a hook fetches the values."""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from shardckpt.format.boxes import whole
from shardckpt.host.tensors import torch_dtype
from shardckpt.state import pytorch
from shardckpt.state.framework import StandIns
from shardckpt.state.temporary import Changes, with_changes_undone
from shardckpt.state.tensors.kinds import Step

T = TypeVar("T")


class _Place(NamedTuple):
    """Where a hook looks for one tensor: in a dict, or in a loader that has a dict and an index of files."""

    store: Any
    key: str

    @classmethod
    def of(cls, store: Any, key: str) -> "_Place":
        while pytorch.is_instance(store, "accelerate.utils.offload", "PrefixedDataset"):
            store, key = store.dataset, store.prefix + key
        return cls(store, key)

    @property
    def _in_memory(self) -> Any:
        return getattr(self.store, "state_dict", self.store)

    @property
    def exists(self) -> bool:
        return self.key in self._in_memory or self.key in getattr(self.store, "index", ())

    @property
    def is_borrowed(self) -> bool:
        """Whether it is read from a published model's own file, which a load must not write to."""
        return self.key not in self._in_memory and bool(self.store.index[self.key].get("safetensors_file"))

    def tensor(self) -> torch.Tensor:
        """A file is mapped, since the model may be larger than memory. Unless it is borrowed, writes go to it."""
        if self.key in self._in_memory or self.is_borrowed:
            return self.store[self.key]
        entry = self.store.index[self.key]
        file = os.path.join(self.store.save_folder, f"{self.key}.dat")
        shape, dtype = tuple(entry["shape"]), torch_dtype(entry["dtype"])
        return torch.from_file(file, os.access(file, os.W_OK), whole(shape).volume, dtype=dtype).view(shape)

    def put(self, tensor: torch.Tensor) -> None:
        """As accelerate would have offloaded it."""
        if self.key not in self._in_memory and self.store.save_folder:
            os.makedirs(self.store.save_folder, exist_ok=True)
            offload = sys.modules["accelerate.utils.offload"]
            offload.offload_weight(tensor.detach(), self.key, self.store.save_folder, self.store.index)
        else:
            self._in_memory[self.key] = tensor.detach()


class Offloaded(StandIns):
    """Shows each offloaded tensor with its values, in the memory or the file that its hook fetches them from."""

    def __init__(self, found: list[tuple[nn.Module, str, torch.Tensor, _Place]]) -> None:
        self._shown: dict[nn.Module, dict[str, torch.Tensor]] = {}
        self._places: dict[int, tuple[torch.Tensor, list[_Place]]] = {}  # by the id of a meta tensor; ties have several
        for layer, name, empty, place in found:
            if id(empty) not in self._places:
                values = place.tensor().detach()
                if isinstance(empty, nn.Parameter):
                    values = nn.Parameter(values, empty.requires_grad)
                self._places[id(empty)] = values, []
            stand_in, places = self._places[id(empty)]
            places.append(place)
            self._shown.setdefault(layer, {})[name] = stand_in

    def during(self, work: Callable[[], T]) -> T:
        def show_and_work(changes: Changes) -> T:
            for layer, tensors in self._shown.items():
                for attribute, replaced in pytorch.with_tensors(layer, tensors).items():
                    changes.set(layer, attribute, replaced)
            return work()

        return with_changes_undone(show_and_work)

    def steps_after_filling(self, loaded: set[int]) -> list[Step]:
        """Those that take the values of these stand-ins to each place that has not got them already."""
        return [
            partial(_bring_up_to_date, stand_in, places)
            for stand_in, places in self._places.values()
            if id(stand_in) in loaded
        ]


def _bring_up_to_date(stand_in: torch.Tensor, places: list[_Place]) -> None:
    for at, place in enumerate(places):
        if place.is_borrowed:
            place.put(stand_in)
        elif at:
            place.tensor().copy_(stand_in)


def offloaded_in(module: nn.Module) -> Offloaded | None:
    if "accelerate.hooks" not in sys.modules:
        return None
    found = []
    for owner in pytorch.layers_of(module):
        for hook in _offloading(vars(owner).get("_hf_hook")):
            for prefix, layer in owner.named_modules() if hook.place_submodules else [("", owner)]:
                for name, tensor in pytorch.own_tensors(layer):
                    place = _Place.of(hook.weights_map, f"{prefix}.{name}".lstrip("."))
                    if tensor is not None and tensor.is_meta and place.exists:
                        found.append((layer, name, tensor, place))
    return Offloaded(found) if found else None


def _offloading(hook: Any) -> Iterator[Any]:
    if hook is not None:
        if getattr(hook, "offload", False) is True and getattr(hook, "weights_map", None) is not None:
            yield hook
        for inner in getattr(hook, "hooks", ()):
            yield from _offloading(inner)
