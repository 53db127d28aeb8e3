"""DistributedDataParallel, which keeps a module's parameters the same on the ranks of its group."""

from typing import Any

import torch.distributed as dist

from shardckpt.state.framework import Framework, Replicas
from shardckpt.state.pytorch import is_instance


class Ddp(Framework):
    def replicas(self, wrapper_or_engine: Any) -> Replicas | None:
        wrapper = wrapper_or_engine
        if not is_instance(wrapper, "torch.nn.parallel.distributed", "DistributedDataParallel"):
            return None
        synced = (each for name, each in wrapper.module.named_parameters() if name not in wrapper.parameters_to_ignore)
        return Replicas(synced, min(dist.get_process_group_ranks(wrapper.process_group)))
