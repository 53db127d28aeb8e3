"""The fp32 masters of each of DeepSpeed's optimizer wrappers, and where each parameter lies in them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardckpt.errors import UnsupportedError
from shardckpt.frameworks.deepspeed import nvme
from shardckpt.frameworks.deepspeed.parameters import order_in_partitions, partition_of, shape_of
from shardckpt.state.optimizers.masters import Master, StateLayout, Stretch
from shardckpt.state.tensors.axis_orders import order_of
from shardckpt.state.tensors.subclasses import elements_of

MOMENTUM = "momentum_buffer"


def _flat_masters(wrapper: Any, groups: Any, flats: Any, tensors: Any, process_groups: Any) -> Iterator[Master]:
    for number, (parameters, flat, master) in enumerate(zip(groups, flats, tensors, strict=True)):
        first = torch.distributed.get_rank(process_groups[number]) * master.numel() if process_groups else 0
        stretches = []
        for parameter in parameters:
            # DeepSpeed's own mappings are wrong under round-robin gradients; where the data lies never is.
            data = elements_of(parameter.detach())
            position = (data.data_ptr() - flat.data_ptr()) // flat.element_size()
            if data.numel() and not (data.device == flat.device and 0 <= position <= flat.numel() - data.numel()):
                raise UnsupportedError("A parameter no longer lies in DeepSpeed's flat buffer: its .data was replaced.")
            start, stop = (min(max(at - position, 0), parameter.numel()) for at in (first, first + master.numel()))
            offset = position + start - first if start < stop else 0
            order = order_of(data)  # some versions of ZenFlow flatten each matrix by columns
            stretches.append(Stretch(parameter, shape_of(parameter), start, stop, offset, order=order))
        yield _with_momentum(Master(master, wrapper.optimizer, number, bool(process_groups), stretches))


def _uses_muon(master: Master) -> bool:
    return bool(master.stepped_by.param_groups[master.group].get("use_muon"))


def _with_momentum(master: Master) -> Master:
    if _uses_muon(master):
        master.own_layouts[MOMENTUM] = StateLayout(master.stretches, master.tensor.numel(), master.tensor.dtype)
    return master


def _stage2_masters(wrapper: Any) -> Iterator[Master]:
    tensors, groups = wrapper.single_partition_of_fp32_groups, wrapper.real_dp_process_group
    for master in _flat_masters(wrapper, wrapper.bit16_groups, wrapper.bit16_groups_flat, tensors, groups):
        if _uses_muon(master) and not wrapper.cpu_offload:
            master.own_layouts[MOMENTUM] = _whole_matrices(wrapper, master)
        yield master


def _whole_matrices(wrapper: Any, master: Master) -> StateLayout:
    """Muon's momentum is for all of each matrix that the partition touches."""
    stretches, size = [], 0
    for parameter in wrapper.params_in_partition[master.group]:
        stretches.append(Stretch(parameter, shape_of(parameter), 0, parameter.numel(), size))
        size += parameter.numel()
    return StateLayout(stretches, size, wrapper.gradient_accumulation_dtype)


def _stage3_masters(wrapper: Any) -> Iterator[Master]:
    for number, (parameters, tensor) in enumerate(
        zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True)
    ):
        stretches, size = [], 0
        is_swapped = wrapper._swappable_optimizer_subgroup(number)
        for parameter in parameters:
            start, stop, flat = partition_of(parameter)
            # In fp32, ZeRO-3 can step the weights themselves.
            is_the_weight = not is_swapped and flat.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()
            order = order_in_partitions(parameter)
            stretches.append(Stretch(parameter, shape_of(parameter), start, stop, size, is_the_weight, order))
            size += parameter.ds_tensor.ds_numel
        facts = (_stage3_optimizer(wrapper, number), wrapper.sub_group_to_group_id[number], True, stretches)
        if is_swapped:
            swapper = wrapper.optimizer_swapper
            data = nvme.master_data(swapper, tensor, size)
            yield _with_momentum(nvme.SwappedMaster(data, *facts, swapper=swapper, stand_in=tensor))
        else:
            yield _with_momentum(Master(tensor, *facts))


def _stage3_optimizer(wrapper: Any, number: int) -> torch.optim.Optimizer:
    """Under a partial offload, a second optimizer steps the sub-groups that stay on the GPU."""
    if hasattr(wrapper, "_sub_group_optimizer"):  # from 0.20 on
        return wrapper._sub_group_optimizer(number)
    stays = wrapper.offload_optimizer and wrapper.subgroup_to_device[number] != "cpu"
    return wrapper.backup_optimizer if stays else wrapper.optimizer


def _unfused_masters(wrapper: Any) -> Iterator[Master]:
    for number, (parameters, tensors) in enumerate(zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)):
        for parameter, master in zip(parameters, tensors, strict=True):
            stretch = Stretch(parameter, shape_of(parameter), 0, parameter.numel(), 0)
            yield Master(master, wrapper.optimizer, number, False, [stretch])


# By the exact class, since a subclass may keep its state elsewhere.
FINDERS: dict[str, Callable[[Any], Iterator[Master]]] = {
    "DeepSpeedZeroOptimizer": _stage2_masters,
    "ZenFlowZeroOptimizerSequential": _stage2_masters,
    "ZenFlowZeroOptimizerParallel": _stage2_masters,
    "BF16_Optimizer": lambda o: _flat_masters(
        o, o.bf16_groups, o.bf16_groups_flat, o.fp32_groups_flat_partition, o.real_dp_process_group
    ),
    "FP16_Optimizer": lambda o: _flat_masters(o, o.fp16_groups, o.fp16_groups_flat, o.fp32_groups_flat, None),
    "FP16_UnfusedOptimizer": _unfused_masters,
    "DeepSpeedZeroOptimizer_Stage3": _stage3_masters,
}
