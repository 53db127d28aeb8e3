"""TorchAO: the weights that FSDP2 is to gather as float8, and the state of its low-bit optimizers."""

import sys
from typing import Any

import torch

from shardckpt.format.boxes import Shape
from shardckpt.state.frameworks.pytorch import is_instance

_FSDP_UTILS = "torchao.float8.fsdp_utils"
LOW_BIT_STATES = (
    "torchao.optim.subclass_8bit.OptimState8bit",
    "torchao.optim.subclass_4bit.OptimState4bit",
    "torchao.optim.subclass_fp8.OptimStateFp8",
)
# These inner tensors of such a state follow its elements in row-major order, along their first axis.
BLOCKWISE = ("codes", "scale")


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


def low_bit_shape(codes: Shape, settings: list[Any]) -> Shape:
    """4-bit codes are flat, so that state has its shape among its settings."""
    return next((tuple(setting) for setting in settings if isinstance(setting, tuple)), codes)


def low_bit_settings_for(shape: Shape, dtype: torch.dtype, settings: list[Any]) -> list[Any]:
    """The dtype is only the one that it shows, which is its parameter's."""
    changed = {torch.Size: torch.Size(shape), tuple: torch.Size(shape), torch.dtype: dtype}
    return [changed.get(type(setting), setting) for setting in settings]
