"""The files of a DeepSpeed tag, by the numbers in their names."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

from shardckpt.conversion.readers.single_file import read_whole_file
from shardckpt.conversion.regions import Region
from shardckpt.conversion.source import Source
from shardckpt.errors import DamagedError, UnsupportedError
from shardckpt.storage.location import Location
from shardckpt.text import some_of

_N = r"([0-9]{1,9})"
_COPY_THEM = "If the job ran on several machines without a shared disk, copy each machine's files into this folder."
_MOST_NAMED = 1000


def is_tag_folder(names: Iterable[str]) -> bool:
    return any(name.endswith(("model_states.pt", "_optim_states.pt")) for name in names)


class Files:
    """One kind of file. A key has the numbers in a name, in their order there, and 0 for one that is left out."""

    def __init__(self, folder: Location, names: list[str], pattern: str, template: str) -> None:
        self._folder, self._template = folder, template
        matches = list(filter(None, (re.fullmatch(pattern, name) for name in names)))
        self.names = {tuple(int(number or 0) for number in match.groups()): match[0] for match in matches}
        if len(self.names) < len(matches):
            raise DamagedError(f"{folder} has two files for one rank, so it mixes two saves. Remove the older files.")

    def require(self, keys: Iterable[tuple[int, ...]], what: str = "") -> None:
        if missing := list(islice((key for key in keys if key not in self.names), _MOST_NAMED)):
            names = some_of((self._template.format(*key) for key in missing), 3)
            whose = f"the {what} file of rank {some_of(key[0] for key in missing)}: " if what else ""
            raise DamagedError(f"{self._folder} lacks {whose}{names}. {_COPY_THEM}")

    def source(self, *key: int) -> Source:
        self.require([key])
        return read_whole_file(Region.whole(self._folder / self.names[key]))

    def tree(self, *key: int) -> Any:
        return self.source(*key).tree


class Tag:
    def __init__(self, folder: Location) -> None:
        names = list(folder.list())
        if "offloaded_tensors" in names:
            raise UnsupportedError(
                f"{folder} was saved with NVMe offload, and its swap files cannot be converted. Load it with "
                "engine.load_checkpoint(), and save the engine with shardckpt.save()."
            )

        def starts(prefix: str) -> bool:
            return any(name.startswith(prefix) for name in names)

        def files(pattern: str, template: str) -> Files:
            return Files(folder, names, pattern + r"_states\.pt", template + "_states.pt")

        by_rank = any(name.startswith("zero_pp_rank_") and name.endswith("_model_states.pt") for name in names)
        sliced = any(re.match(r"layer_\d+-model_\d", name) for name in names)
        self.models = files(
            rf"(?:zero_pp_rank_{_N}_)?mp_rank_{_N}_model", "zero_pp_rank_{0}_" * by_rank + "mp_rank_{1:02d}_model"
        )
        self.optimizers = files(
            rf"(?:bf16_)?zero_pp_rank_{_N}_mp_rank_{_N}_optim",
            "bf16_" * starts("bf16_") + "zero_pp_rank_{0}_mp_rank_{1:02d}_optim",
        )
        self.layers = files(
            rf"layer_{_N}(?:-model_{_N})?-model", "layer_{0:02d}" + "-model_{1:02d}" * sliced + "-model"
        )
        self.experts = files(
            rf"layer_{_N}_expert_{_N}_mp_rank_{_N}_model", "layer_{0}_expert_{1}_mp_rank_{2:02d}_model"
        )
        self.expert_optimizers = files(rf"expp_rank_{_N}_mp_rank_{_N}_optim", "expp_rank_{0}_mp_rank_{1:02d}_optim")
        kinds = (self.models, self.optimizers, self.layers, self.experts, self.expert_optimizers)
        known = {name for kind in kinds for name in kind.names.values()}
        if others := [name for name in names if re.fullmatch(r"(layer|expert)_\d.*_states\.pt", name)]:
            if unknown := sorted(set(others) - known):
                raise UnsupportedError(f"{folder} holds {some_of(unknown, 2)}, whose layout is not supported.")
