"""Where FSDP2 wants a module's tensors."""

import torch
from torch import nn

from shardckpt.state.framework import Framework
from shardckpt.state.pytorch import is_instance


class Fsdp2(Framework):
    def devices(self, layer: nn.Module) -> dict[int, torch.device]:
        """By id: the CPU for offloaded parameters, and the device that computes for buffers."""
        found = {}
        if is_instance(layer, "torch.distributed.fsdp", "FSDPModule"):
            state = layer._get_fsdp_state()  # type: ignore[operator]
            found = {id(buffer): state._device for buffer in layer.buffers()}
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            for group in filter(None, groups):
                offloaded = [each.sharded_param for each in group.fsdp_params if each.offload_to_cpu]
                found.update(dict.fromkeys(map(id, offloaded), torch.device("cpu")))
        return found
