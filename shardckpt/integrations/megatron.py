"""Strategies for Megatron Core's dist_checkpointing. Each of its checkpoint folders is a run that keeps one."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.core import maybe_load_config
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies import base
from megatron.core.dist_checkpointing.strategies import torch as torch_dist

from shardckpt.arguments import checked_save_options
from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.integrations.dcp import Reader, Writer
from shardckpt.run import beside
from shardckpt.run.listing import Run
from shardckpt.run.scanning import Scanner
from shardckpt.run.selectors import one_checkpoint
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import locate

__all__ = ["LoadStrategy", "SaveStrategy"]

_BACKEND, _VERSION = "shardckpt", 1
_ITERATION = re.compile(r"iter_(\d{1,18})")


class _Writer(Writer):
    files_beside = ("common.pt",)


class SaveStrategy(base.SaveShardedStrategy):
    """`save_options` are those of `shardckpt.save`. Each save links what is unchanged from the one before."""

    def __init__(self, *, save_options: Mapping[str, Any] | None = None) -> None:
        super().__init__(_BACKEND, _VERSION)
        self._options = checked_save_options(save_options)
        # A folder has one common.pt, so an older checkpoint beside the newest would load with another's values.
        if refused := self._options.keys() & {"fallback", "keep", "keep_every", "keep_best", "pin"}:
            raise UsageError(f"Megatron finds and deletes checkpoints itself, so it cannot use {min(refused)}=.")
        self._previous: Path | str | None = None

    @property
    def can_handle_sharded_objects(self) -> bool:
        return True

    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Path | str) -> None:
        by_key = torch_dist._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)[0]
        # Megatron pickles each key's objects as a list. DCP's planner does the same, but lets plain ones be seen.
        objects = {key: [each.data for each in parts] for key, parts in by_key.items() if _is_object(parts[0])}
        tensors = torch_dist.mcore_to_pyt_state_dict({key: by_key[key] for key in by_key if key not in objects})
        iteration = _ITERATION.fullmatch(Path(checkpoint_dir).name)
        usual: dict[str, Any] = {"step": iteration and int(iteration[1]), "keep": 1, "reuse_from": self._previous}
        dcp.save(
            tensors | objects,
            storage_writer=_Writer(checkpoint_dir, **usual | self._options),
            planner=dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
        )
        self._previous = checkpoint_dir


class _InPlacePlanner(torch_dist.MCoreLoadPlanner):
    """Megatron's own two methods serve FP8 tensors, which its `load` has by then replaced with plain ones."""

    resolve_tensor = dcp.DefaultLoadPlanner.resolve_tensor
    commit_tensor = dcp.DefaultLoadPlanner.commit_tensor


class LoadStrategy(torch_dist.TorchDistLoadShardedStrategy):
    """Megatron's own checkpoints still load, so a run can switch midway."""

    def load(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Path | str) -> dict[str, Any]:
        if not _is_ours(checkpoint_dir):
            return super().load(sharded_state_dict, checkpoint_dir)
        folder = locate(checkpoint_dir)
        with explaining(f"load from {folder}"):  # Megatron has read its own file by now, and checked nothing
            beside.require_intact(one_checkpoint(Run(folder, scanner=Scanner(closely=False)), None), root=folder)
        tensors = [each for each in nested_values(sharded_state_dict) if isinstance(each, ShardedTensor)]
        planner = _InPlacePlanner(
            shapes_validation_sharded_tensors=[each for each in tensors if not each.allow_shape_mismatch],
            allow_shape_mismatch_sharded_tensors={each.key: each for each in tensors if each.allow_shape_mismatch},
        )
        by_key, *mappings = torch_dist._replace_state_dict_keys_with_sharded_keys(sharded_state_dict)
        state = torch_dist.mcore_to_pyt_state_dict(by_key, is_loading=True)
        dcp.load(state, storage_reader=Reader(checkpoint_dir), planner=planner)
        unwrapped = {key: torch_dist._unwrap_pyt_sharded_tensor(value) for key, value in state.items()}
        loaded = torch_dist._replace_sharded_keys_with_state_dict_keys(unwrapped, *mappings)
        torch_dist._restore_dict_types(loaded, sharded_state_dict)
        return loaded

    def load_tensors_metadata(self, checkpoint_dir: Path | str, metadata: dcp.Metadata | None = None) -> dict[str, Any]:
        if metadata is None and _is_ours(checkpoint_dir):
            metadata = Reader(checkpoint_dir).read_metadata()
        return super().load_tensors_metadata(checkpoint_dir, metadata)

    def load_sharded_metadata(self, checkpoint_dir: Path | str) -> dict[str, Any]:
        if not _is_ours(checkpoint_dir):
            return super().load_sharded_metadata(checkpoint_dir)
        metadata = Reader(checkpoint_dir).read_metadata()
        tensors = self.load_tensors_metadata(checkpoint_dir, metadata)
        objects = (ShardedObject.empty_from_unique_key(k) for k in metadata.state_dict_metadata if k not in tensors)
        return {each.unique_key: each for each in objects} | tensors

    def remove_sharded_tensors(self, checkpoint_dir: str, key_prefix: str) -> None:
        if _is_ours(checkpoint_dir):
            raise UnsupportedError("A committed checkpoint is never changed. Save again without those tensors.")
        super().remove_sharded_tensors(checkpoint_dir, key_prefix)


def _is_ours(checkpoint_dir: Path | str) -> bool:
    config = maybe_load_config(str(checkpoint_dir))
    return config is None or config.sharded_backend == _BACKEND


def _is_object(part: object) -> bool:
    return isinstance(part, ShardedObject)


# Megatron looks a folder's backend up wherever it is given no strategy, as in load_common_state_dict.
base.register_default_strategy(base.StrategyAction.LOAD_SHARDED, _BACKEND, _VERSION, LoadStrategy())
base.register_default_strategy(base.StrategyAction.SAVE_SHARDED, _BACKEND, _VERSION, SaveStrategy())
