"""The weights that FSDP2 is to gather as float8."""

import sys
from typing import Any

import torch

from shardckpt.state.pytorch import is_instance

_FSDP_UTILS = "torchao.float8.fsdp_utils"


def _is_float8_weight(tensor: object) -> bool:
    return type(tensor) is not torch.Tensor and is_instance(tensor, _FSDP_UTILS, "WeightWithDynamicFloat8CastTensor")


def is_float8_layer(module: object) -> bool:
    return is_instance(module, "torchao.float8.float8_linear", "Float8Linear")


def elements_of(tensor: Any) -> torch.Tensor:
    """The weight in full precision. Any other tensor is returned as it is."""
    return tensor._tensor if _is_float8_weight(tensor) else tensor


def has_scale(tensor: Any) -> bool:
    return _is_float8_weight(tensor) and tensor._precomputed_scale is not None


def forget_scale(weight: Any) -> None:
    """The next forward pass then computes one, over the ranks of FSDP's mesh alone."""
    weight._precomputed_scale = None


def compute_scale(layer: torch.nn.Module) -> None:
    """A collective, over all ranks that have a part of the weight."""
    sys.modules[_FSDP_UTILS].precompute_float8_dynamic_scale_for_fsdp(layer)
