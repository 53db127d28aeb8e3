"""torchtitan's CheckpointManager, with shardckpt as its storage. Its folder is a run."""

from dataclasses import dataclass, field
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torchtitan.components import checkpointer
from torchtitan.components.checkpointer import MODEL, AsyncMode
from torchtitan.tools.garbage_collector import GarbageCollector

from shardckpt.api.runs import checkpoints
from shardckpt.integrations.dcp import Reader
from shardckpt.integrations.dcp.reader import ResumingReader, holds_a_run
from shardckpt.integrations.dcp.writer import FrameworkWriter
from shardckpt.storage.location import locate

__all__ = ["CheckpointManager"]


class CheckpointManager(checkpointer.CheckpointManager):
    """torchtitan's own checkpoints in the folder still load, so a run can switch midway. They are never deleted."""

    @dataclass(kw_only=True, slots=True)
    class Config(checkpointer.CheckpointManager.Config):
        save_options: dict[str, Any] = field(default_factory=dict)
        """Options of `shardckpt.save`."""

    def __init__(self, config: Config, **arguments: Any) -> None:
        super().__init__(config, **arguments)
        self._options = {"keep": config.keep_latest_k or None, **config.save_options}
        self._fallback = self._options.get("fallback")
        FrameworkWriter(self.folder, **self._options)  # refuses a wrong option now, and not after hours of training
        self._saving_step = 0
        self._asked_step: int | None = None
        self._our_steps: list[int] = []  # during a load, from the oldest to the newest

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        self._saving_step = curr_step
        return super()._save(curr_step, last_step)

    def dcp_save(
        self,
        state_dict: dict[str, Any],
        checkpoint_id: str,
        async_mode: AsyncMode,
        enable_garbage_collection: bool = False,
        to_hf: bool = False,
    ) -> Any:
        if to_hf:
            return super().dcp_save(state_dict, checkpoint_id, async_mode, enable_garbage_collection, to_hf)
        options: dict[str, Any] = {"pin": self._is_purge_exempt(self._saving_step), **self._options}
        writer, outcome = FrameworkWriter(self.folder, step=self._saving_step, **options), None
        if async_mode == AsyncMode.DISABLED:
            dcp.save(state_dict, storage_writer=writer)
        else:
            apart = {"async_checkpointer_type": AsyncCheckpointerType.PROCESS, "async_stager": self.stager}
            how = apart if async_mode == AsyncMode.ASYNC_WITH_PINNED_MEM else {}
            outcome = dcp.async_save(state_dict, storage_writer=writer, process_group=self.pg, **how)
        if enable_garbage_collection:
            GarbageCollector.collect("GC collection after a checkpoint.")
        return outcome

    def _purge_stale_checkpoints(self, **_: Any) -> None:
        """A save prunes the run itself, and only once the new checkpoint is committed."""

    def load(self, step: int = -1) -> bool:
        self._asked_step = None if step == -1 else step
        try:
            if holds_a_run(self.folder, self._fallback):
                listed = checkpoints(self.folder, fallback=self._fallback)
                self._our_steps = [x.step for x in listed if x.status != "incomplete" and x.step is not None]
                locate(self.folder).make_folders()  # or checkpoints in the fallback alone would go unseen
            return super().load(step)
        finally:
            self._our_steps = []

    def _find_load_step(self, folder: str = "", max_step: int | None = None) -> int:
        ours = [step for step in self._our_steps if max_step is None or step <= max_step]
        return max([super()._find_load_step(folder, max_step), *ours[-1:]])

    def _create_checkpoint_id(self, step: int, folder: str = "") -> str:
        return self.folder if step in self._our_steps else super()._create_checkpoint_id(step, folder)

    def _load_checkpoint(self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, **how: Any) -> None:
        if checkpoint_id == self.folder and self._our_steps:
            reader: Reader = ResumingReader(self.folder, step=self._asked_step, fallback=self._fallback)
        elif not from_hf and holds_a_run(checkpoint_id):  # initial_load_path
            reader = Reader(checkpoint_id)
        else:
            return super()._load_checkpoint(states, checkpoint_id, from_hf=from_hf, **how)
        dcp.load(state_dict := self._flattened_model_states_sd(states), storage_reader=reader)
        if MODEL in states:
            states[MODEL].load_state_dict(state_dict)
