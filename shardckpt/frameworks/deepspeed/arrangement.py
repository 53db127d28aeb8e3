"""Shows one rank's part of a parallel model under the names and shapes that it has in the whole model."""

from collections.abc import Mapping

import torch

from shardckpt.format.boxes import Box, whole
from shardckpt.format.values import Path
from shardckpt.frameworks.deepspeed.engine_state import EngineState
from shardckpt.frameworks.deepspeed.model_part import ModelPart, Spread
from shardckpt.frameworks.deepspeed.parameters import shape_of
from shardckpt.frameworks.deepspeed.part_names import COPY, SLICE, PartName
from shardckpt.state.target import Target
from shardckpt.state.temporary import Changes
from shardckpt.state.tensors.marks import DECLARATION, Split


def arrangements(target: Target) -> list["Arrangement"]:
    parts = [part for engine in target.engines if isinstance(engine, EngineState) and (part := engine.model_part())]
    return [
        Arrangement(target, path, part)
        for part in parts
        for path, view in target.modules.items()
        if view.given is part.module
    ]


class Arrangement:
    """Its methods take the names that the module has on this rank."""

    def __init__(self, target: Target, path: Path, part: ModelPart) -> None:
        self.path, self.part, self._target = path, part, target
        self.view = view = target.modules[path].original
        self.spreads = {name: self._spread_of(name, tensor) for name, tensor in view.tensors.items()}
        self._prefixes = {
            prefix: f"{prefix[: prefix.rfind('.', 0, -1) + 1]}{part.numbers[id(module)]}."
            for prefix, module in view.parts
            if id(module) in part.numbers
        }

    def _spread_of(self, name: str, tensor: torch.Tensor) -> Spread:
        spread, declared = self.part.spread_of(name, tensor), getattr(tensor, DECLARATION, None)
        if declared is None or self.part.slice.total == 1:
            return spread
        is_repeated = spread.is_repeated and name.startswith(tuple(self.part.other_prefixes))
        if not isinstance(declared, tuple):  # marked per_rank
            return Spread(None, True, is_repeated)
        local = shape_of(tensor)
        return Spread(Split(declared[0], ((whole(local), Box(declared[1], local)),)), True, is_repeated)

    def whole_name(self, name: str) -> str:
        """Also for a submodule's name or prefix."""
        end = 0
        while self._prefixes and (end := f"{name}.".find(".", end) + 1):
            if (prefix := f"{name[: end - 1]}.") in self._prefixes:
                return self._prefixes[prefix][:-1] + name[end - 1 :]
        return name

    def slice_name(self, name: str) -> str:
        return str(PartName(self.whole_name(name), SLICE, self.part.slice))

    def copy_name(self, name: str) -> str:
        return str(PartName(self.whole_name(name), COPY, self.part.place))

    def usual_name(self, name: str) -> str:
        spread = self.spreads.get(name, Spread())
        return self.slice_name(name) if spread.is_slice and not spread.split else self.whole_name(name)

    def apply(self, names: Mapping[str, str], changes: Changes) -> None:
        """Gives the target these names for good. Until undone, slices under plain names are parts of the whole."""
        self._target.show(self.path, self.view.renamed(lambda name: names.get(name) or self.whole_name(name)))
        for name, tensor in self.view.tensors.items():
            if PartName.parse(names.get(name)) is not None:
                changes.remove(tensor, DECLARATION)
            elif split := self.spreads[name].split:
                changes.set(tensor, DECLARATION, split)
