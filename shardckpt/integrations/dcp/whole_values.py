"""Keeps values beside a DCP state without flattening them, so that they load with no template of their form."""

import io
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from shardckpt.integrations.dcp.reader import Reader


class WithWholeValues(dcp.DefaultSavePlanner):
    """Adds each of `values` at the top level, as one entry."""

    def __init__(self, values: Mapping[Any, Any]) -> None:
        super().__init__()
        self._values = values

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        super().set_up_planner(state_dict, storage_meta, is_coordinator)
        self.state_dict.update((str(key), value) for key, value in self._values.items())


class _Unflattened(dcp.DefaultLoadPlanner):
    def __init__(self, weights_only: bool | None) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._weights_only = weights_only

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        loaded = torch.load(value, map_location="cpu", weights_only=self._weights_only)
        self.state_dict[read_item.dest_index.fqn] = loaded


def load_whole_values(reader: Reader, weights_only: bool | None) -> dict[str, Any]:
    """Every entry at the top level. `weights_only` is torch.load's."""
    metadata = reader.read_metadata()
    values = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        if isinstance(entry, dcp.TensorStorageMetadata)
        else None
        for name, entry in metadata.state_dict_metadata.items()
        if len(metadata.planner_data[name]) == 1
    }
    dcp.load(values, storage_reader=reader, planner=_Unflattened(weights_only))
    return values
