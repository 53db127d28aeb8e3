"""TorchAO's float8 training, which wraps the weights that FSDP2 is to gather as float8."""

from typing import Any

import torch

from shardckpt.state.frameworks.pytorch import is_instance


def _is_float8_weight(tensor: object) -> bool:
    return type(tensor) is not torch.Tensor and is_instance(
        tensor, "torchao.float8.fsdp_utils", "WeightWithDynamicFloat8CastTensor"
    )


def elements_of(tensor: Any) -> torch.Tensor:
    """The weight in full precision. Any other tensor is returned as it is."""
    return tensor._tensor if _is_float8_weight(tensor) else tensor


def forget_scale(tensor: Any) -> None:
    """The next forward pass then computes it from the weight."""
    if _is_float8_weight(tensor):
        tensor._precomputed_scale = None
