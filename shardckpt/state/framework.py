"""What a framework can tell the core about live objects. `saving.hooks` and `loading.hooks` add to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from shardckpt.format.values import Path
from shardckpt.state.stateful import Stateful, as_stateful
from shardckpt.state.tensors.kinds import TensorKind, TensorKinds
from shardckpt.state.tensors.subclasses import PLAIN_TYPES

T = TypeVar("T")
Layers = Sequence[tuple[str, nn.Module]]  # a module's parts, each with the prefix of its names


class Engine(ABC):
    """The state of a framework that runs the training step itself, apart from its model and optimizer."""

    @property
    @abstractmethod
    def step(self) -> int: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @property
    def changes_weights_early(self) -> bool:
        """Whether weights or masters can change before any torch optimizer's `step` is called."""
        return False

    def partition_names(self) -> list[str]:
        """The names that this rank's optimizer state has in a conversion of the framework's own files."""
        return []

    @abstractmethod
    def start_at(self, step: int | None) -> None:
        """Takes the place of load_state_dict where another framework wrote the checkpoint."""

    @abstractmethod
    def refresh(self) -> None:
        """Drops whatever was derived from the state that a load has replaced. It may be a collective."""


class Bundle(NamedTuple):
    """A kind of object that stands for several entries of a target."""

    matches: Callable[[object], bool]
    entries: Callable[[Any], dict[str, Any]]
    aliases: Callable[[Any], list[Any]] = lambda _: []  # objects that the entries cover in another form
    is_accumulating: Callable[[Any], bool] = lambda _: False  # whether there are gradients that no step has applied


class Config(NamedTuple):
    """A kind of object that stands for a dict or a list."""

    matches: Callable[[object], bool]
    contents: Callable[[Any], Any]
    rebuilt: Callable[[Any, Any], Any]  # from a live one and new contents


class StandIns:
    """Shows a module with the parameters that it had before a framework flattened them."""

    def during(self, work: Callable[[], T]) -> T:
        return work()


class Replicas(NamedTuple):
    """Parameters that a framework keeps the same on a group of ranks."""

    parameters: Iterable[torch.Tensor]
    group: int  # the same on those ranks, and on no others


class Framework:
    """Each member does nothing here, so a framework overrides only those that concern it."""

    tensor_kinds: Sequence[TensorKind] = ()
    bundles: Sequence[Bundle] = ()
    configs: Sequence[Config] = ()

    def optimizer(self, optimizer: Any, stand_ins: Sequence[StandIns], path: Path) -> Any:
        """An OptimizerKind for it, or else what the next framework is to be asked about."""
        return optimizer

    def stateful(self, value: object) -> Stateful | None:
        """For an object whose own state_dict() and load_state_dict() are not enough."""
        return None

    def stand_ins(self, module: nn.Module) -> StandIns | None:
        return None

    def replicas(self, wrapper_or_engine: object) -> Replicas | None:
        return None

    def devices(self, layer: nn.Module) -> dict[int, torch.device]:
        """By id, the devices on which particular tensors are to leave the meta device."""
        return {}

    def details(self, layers: Layers) -> dict[str, Any]:
        """What to record of a module, for exports."""
        return {}

    def frozen_to_keep(self, module: nn.Module, name_of_key: Callable[[str], str]) -> Callable[[str], bool] | None:
        """For a model with adapters: which frozen parameters, by their names, no published model can supply."""
        return None

    def check_tensor(self, tensor: torch.Tensor, path: Path) -> None:
        """Raises where it cannot be saved by itself."""

    def check_empty_tensor(self, tensor: torch.Tensor, path: Path) -> None:
        """For one that no module of the target holds."""

    def check_inner_state(self, value: object, path: Path) -> None:
        """For a module that the target shows only through another object's state."""


class Frameworks:
    """All of them, in the order in which they are asked."""

    def __init__(self, *frameworks: Framework) -> None:
        self._frameworks = frameworks
        self._having: dict[type, list[Any]] = {}
        self.tensors = TensorKinds([kind for each in frameworks for kind in each.tensor_kinds])
        self.bundles = [bundle for each in frameworks for bundle in each.bundles]
        self._configs = [config for each in frameworks for config in each.configs]

    def __iter__(self) -> Iterator[Framework]:
        return iter(self._frameworks)

    def having(self, hooks: type[T]) -> list[T]:
        if hooks not in self._having:
            self._having[hooks] = [each for each in self._frameworks if isinstance(each, hooks)]
        return self._having[hooks]

    def check_loose_tensor(self, tensor: torch.Tensor, path: Path) -> None:
        """For one that no module of the target holds."""
        if type(tensor) in PLAIN_TYPES and not tensor.numel() and not self.tensors.of(tensor):
            for framework in self._frameworks:
                framework.check_empty_tensor(tensor, path)

    def is_bundle(self, value: object) -> bool:
        return any(bundle.matches(value) for bundle in self.bundles)

    def config(self, value: object) -> Config | None:
        return next((config for config in self._configs if config.matches(value)), None)

    def stateful(self, value: Any) -> Stateful | None:
        """How the value gives and takes its state, or None."""
        if isinstance(value, type):
            return None
        try:
            methods = getattr(value, "state_dict", None), getattr(value, "load_state_dict", None)
        except KeyError:  # from a dict that shows its items as attributes
            return None
        if not all(map(callable, methods)):
            return as_stateful(value)
        special = (found for each in self._frameworks if (found := each.stateful(value)))
        return next(special, None) or Stateful(value.state_dict, value.load_state_dict)
