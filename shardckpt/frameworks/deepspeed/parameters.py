"""The parameters of ZeRO-3, which are empty between steps."""

import sys
from typing import Any, NamedTuple

import torch

from shardckpt.errors import UnsupportedError
from shardckpt.format.boxes import Shape
from shardckpt.format.values import Path
from shardckpt.frameworks.deepspeed import nvme, zenflow
from shardckpt.frameworks.deepspeed.versions import USE_STOCK, internals
from shardckpt.state.optimizers.masters import flat_parts
from shardckpt.state.tensors.axis_orders import Order
from shardckpt.state.tensors.kinds import Placement, TensorKind


class Partition(NamedTuple):
    """Elements start..stop of a parameter, which lie at the beginning of `flat`."""

    start: int
    stop: int
    flat: torch.Tensor


def may_be_a_placeholder(tensor: torch.Tensor) -> bool:
    """Whether it looks like a parameter of ZeRO-3 between steps, in a process that has made such parameters."""
    partitioning = getattr(sys.modules.get("deepspeed.runtime.zero.partition_parameters"), "Init", None)
    return bool(getattr(partitioning, "param_id", 0)) and tensor.shape == (0,) and tensor.is_floating_point()


def has_hidden_master(parameter: torch.Tensor) -> bool:
    """Whether a ZeRO optimizer will overwrite this parameter from its own copy."""
    return hasattr(parameter, "_hp_mapping") or hasattr(parameter, "_z3_optimizer")


def splits(tensor: object) -> bool:
    """Whether this is a parameter of ZeRO-3, which is empty and has its data elsewhere."""
    return getattr(tensor, "ds_tensor", None) is not None


def shape_of(parameter: Any) -> Shape:
    """As the model's forward pass sees it."""
    if not hasattr(parameter, "ds_shape"):
        return tuple(parameter.shape)
    return tuple(reversed(parameter.ds_shape) if zenflow.transposes(parameter) else parameter.ds_shape)


def order_in_partitions(parameter: Any) -> Order | None:
    return (1, 0) if zenflow.transposes(parameter) else None


class Zero3Kind(TensorKind):
    marks = ("ds_tensor",)

    def matches(self, tensor: object) -> bool:
        return splits(tensor)

    def shape(self, tensor: Any) -> Shape:
        return shape_of(tensor)

    def placement(self, tensor: Any, path: Path) -> Placement:
        shape, (start, stop, flat) = shape_of(tensor), partition_of(tensor)
        return Placement(shape, flat_parts(shape, start, stop, flat, order_in_partitions(tensor)), flat)


def partition_of(parameter: Any) -> Partition:
    with internals():
        flat, size = parameter.ds_tensor, parameter.ds_tensor.ds_numel
        if hasattr(flat, "ds_quant_scale"):
            raise UnsupportedError(f"Parameters that ZeRO++ keeps quantized are not supported. {USE_STOCK}")
        start = min(torch.distributed.get_rank(parameter.ds_process_group) * size, parameter.ds_numel)
        data = nvme.parameter_data(parameter) if nvme.is_swapped(parameter) else flat
        return Partition(start, min(start + size, parameter.ds_numel), data)
