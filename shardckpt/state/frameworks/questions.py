"""What saving and loading ask of the frameworks. A new layout or bundle joins one of the two lists here."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from shardckpt.format.boxes import Shape
from shardckpt.format.values import Path
from shardckpt.state.frameworks import accelerate, deepspeed, dtensor, fsdp, fsdp1, torchao, zero_redundancy
from shardckpt.state.frameworks.neutral import Placement


class Layout(Protocol):
    """A way to spread tensors over ranks."""

    def splits(self, tensor: object) -> bool: ...

    def placement(self, tensor: Any, path: Path, /) -> Placement: ...


class Bundle(NamedTuple):
    """A kind of object that stands for several entries of a target."""

    matches: Callable[[object], bool]
    entries: Callable[[Any], dict[str, Any]]
    aliases: Callable[[Any], list[Any]] = lambda _: []


class Collective(NamedTuple):
    """Work on a layer that blocks until all of `ranks` do it too."""

    layer: str
    ranks: tuple[int, ...]
    run: Callable[[], None]


LAYOUTS: tuple[Layout, ...] = (dtensor, deepspeed, fsdp1)
MARKS = (*deepspeed.MARKS, *fsdp1.MARKS)  # attributes that make a plain tensor special
BUNDLES = (
    Bundle(accelerate.is_accelerator, accelerate.entries),  # first, since it may hold an engine
    Bundle(deepspeed.is_engine, deepspeed.entries, deepspeed.aliases),
)


def layout_of(tensor: object) -> Layout | None:
    if type(tensor) is not torch.Tensor:
        for layout in LAYOUTS:
            if layout.splits(tensor):
                return layout
    return None


def is_bundle(value: object) -> bool:
    return any(bundle.matches(value) for bundle in BUNDLES)


def is_facade(tensor: object) -> bool:
    """Whether the tensor acts as a whole one, and wraps a tensor that is only this rank's part."""
    return type(tensor) is not torch.Tensor and dtensor.splits(tensor)


def behind_facade(tensor: torch.Tensor) -> torch.Tensor:
    return dtensor.local_elements(tensor) if is_facade(tensor) else tensor


def _has_scale(tensor: torch.Tensor) -> bool:
    return is_facade(tensor) and torchao.has_scale(dtensor.local_tensor(tensor))


def steps_after_filling(tensor: torch.Tensor) -> list[Callable[[], None]]:
    """These drop what was computed from its present values."""
    return [partial(torchao.forget_scale, dtensor.local_tensor(tensor))] if _has_scale(tensor) else []


def collectives_after_loading(layers: Iterable[tuple[str, torch.nn.Module]]) -> list[Collective]:
    """These compute again what was computed from their present weights."""
    return [
        Collective(name, dtensor.ranks_of_one_replica(weight), partial(torchao.compute_scale, layer))
        for name, layer in layers
        if torchao.is_float8_layer(layer)
        for weight in filter(_has_scale, layer.parameters(recurse=False))
    ]


def is_placeholder(tensor: object) -> bool:
    """Whether the tensor is empty between steps, while its framework keeps this rank's part elsewhere."""
    return deepspeed.splits(tensor) or fsdp1.splits(tensor)


def whole_shape(tensor: torch.Tensor) -> Shape:
    return fsdp1.shape_of(tensor) if fsdp1.splits(tensor) else deepspeed.shape_of(tensor)


def has_hidden_master(parameter: torch.Tensor) -> bool:
    """Whether an engine's next step will overwrite this parameter from a copy of its own."""
    return deepspeed.has_hidden_master(parameter)


def needs_engine(parameter: torch.Tensor) -> bool:
    """Whether it would pass for a whole tensor, and only its engine can say of what it is a slice."""
    return deepspeed.needs_engine(parameter)


def layout_settings(group: dict[str, Any]) -> tuple[str, ...]:
    """The keys of an optimizer's group that say how it is spread over the ranks, as for DeepSpeed's experts."""
    return tuple(key for key in ("moe", "name") if key in group) if group.get("moe") is True else ()


def homes_in(modules: Iterable[torch.nn.Module]) -> dict[int, torch.device]:
    """By id, the devices that a framework wants particular tensors of these modules on."""
    return {key: device for module in modules for key, device in fsdp.homes(module).items()}


def usual_home(tensor: torch.Tensor) -> torch.device:
    """Where any other tensor on the meta device gets its memory."""
    device = torch.device(dtensor.home_device(tensor)) if is_facade(tensor) else torch.get_default_device()
    return torch.device("cpu") if device.type == "meta" else device


def kind_of_optimizer(optimizer: Any) -> str:
    """The name of the class that computes the step, inside any wrappers."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer) and inner is not optimizer:
        optimizer = inner
    return type(optimizer).__name__


def step_counter(optimizer: Any) -> Any:
    """The optimizer that counts the steps in this one's state. DeepSpeed's Muon leaves that to an Adam."""
    if isinstance(optimizer, zero_redundancy.Share):
        return optimizer.optimizer
    return getattr(optimizer, "aux_optimizer", None) or optimizer


def keeps_state_of(optimizer: Any, parameter: torch.Tensor) -> bool:
    """False where another rank does."""
    return not isinstance(optimizer, zero_redundancy.Share) or id(parameter) in optimizer.own_ids


def bare_optimizer(optimizer: Any, path: Path) -> Any:
    optimizer = accelerate.bare_optimizer(optimizer)
    return zero_redundancy.Share(optimizer, path) if zero_redundancy.is_sharded(optimizer) else optimizer
