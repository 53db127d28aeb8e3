"""State that ZeRO-Infinity keeps in swap files. They are mapped, so that it need not fit in memory.

DeepSpeed reads and writes them with O_DIRECT, which Linux keeps in step with a mapping.
"""

import mmap
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from shardckpt.frameworks.deepspeed.versions import internals
from shardckpt.state.optimizers.masters import Master

_SUFFIX = ".tensor.swp"


def mapped(path: str, dtype: torch.dtype, count: int) -> torch.Tensor:
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), count * dtype.itemsize), dtype=dtype)


def is_swapped(parameter: Any) -> bool:
    return parameter.ds_tensor.final_location == "nvme"


def parameter_data(parameter: Any) -> torch.Tensor:
    """A partition that has been swapped in is at least as new as its file."""
    parameter.nvme_swapper.synchronize_writes()
    parameter.nvme_swapper.synchronize_reads()
    return parameter.ds_tensor if parameter.ds_tensor.status.name == "AVAILABLE" else _parameter_file(parameter)


def write_back(parameters: Iterable[Any]) -> None:
    """DeepSpeed drops a partition that it has swapped in without writing it, and would so undo a load."""
    for parameter in filter(is_swapped, parameters):
        if parameter_data(parameter) is parameter.ds_tensor:
            file = _parameter_file(parameter)
            file.copy_(parameter.ds_tensor[: len(file)])


def _parameter_file(parameter: Any) -> torch.Tensor:
    swapper = parameter.nvme_swapper
    return mapped(swapper.get_path(parameter, must_exist=True), swapper.dtype, parameter.ds_tensor.ds_numel)


def master_data(swapper: Any, stand_in: Any, count: int) -> torch.Tensor:
    return mapped(os.path.join(swapper.swap_folder, stand_in.ds_id + _SUFFIX), swapper.dtype, count)


@dataclass(eq=False, kw_only=True)
class SwappedMaster(Master):
    """In the place of the master and its state, the optimizer has tensors that are empty or stale."""

    swapper: Any
    stand_in: Any

    @internals()
    def state(self) -> dict[str, Any]:
        on_disk = set(map(id, self._files().get_compute_tensors()))
        return {
            name: master_data(self.swapper, value, len(self.tensor)) if id(value) in on_disk else value
            for name, value in self.stepped_by.state.get(self.stand_in, {}).items()
        }

    @internals()
    def _new_state(self, name: str) -> torch.Tensor:
        path, count = self._path_of(name), len(self.tensor)
        with open(path, "wb") as file:
            # Space is taken now, since a full disk under a mapping would end the process.
            os.posix_fallocate(file.fileno(), 0, self.swapper._io_aligned_numel(count) * self.tensor.itemsize)
        return mapped(path, self.swapper.dtype, count)

    @internals()
    def set_state(self, state: dict[str, Any]) -> None:
        self.stepped_by.state.pop(self.stand_in, None)
        if state:
            self.stepped_by.state[self.stand_in] = state
        files = self._files()
        del files.tensors[1:]
        files.has_state_tensors = False
        self.swapper._update_param_state_info(files, self.stand_in)
        files.release_memory()

    def _files(self) -> Any:
        return self.swapper.swap_params_info[self.stand_in.ds_id]

    def _path_of(self, name: str) -> str:
        return os.path.join(self.swapper.swap_folder, f"{name}-{self.stand_in.ds_id}{_SUFFIX}")
