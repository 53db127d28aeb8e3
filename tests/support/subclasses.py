"""Tensor subclasses that see every operation."""

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


class Doubled(torch.Tensor):
    """Its inner tensor has its dtype and shape, and half its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, half):
        tensor = torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype, device=half.device)
        tensor.half_of_it = half
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        if function is torch.ops.aten.detach.default:
            return cls(arguments[0].half_of_it)
        result = function(*tree_map_only(cls, lambda each: each.half_of_it * 2, arguments), **keywords or {})
        if function is torch.ops.aten.copy_.default and isinstance(arguments[0], cls):
            arguments[0].half_of_it.copy_(result / 2)
            return arguments[0]
        stays = function in (torch.ops.aten.slice.Tensor, torch.ops.aten.alias.default)
        return cls(result / 2) if stays else result


class Flattening(Doubled):
    def __tensor_flatten__(self):
        return ["half_of_it"], None


def holding(tensor):
    return nn.ParameterDict({"weight": nn.Parameter(tensor)})


class Passing(torch.Tensor):
    """The usual wrapper, which has its inner tensor's strides and offset and passes every operation on to it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device, **layout)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        result = function(*tree_map_only(cls, lambda each: each.inner, arguments), **keywords or {})
        return arguments[0] if function._schema.is_mutable else tree_map_only(torch.Tensor, cls, result)


class PassingAndFlattening(Passing):
    def __tensor_flatten__(self):
        return ["inner"], None


class Scaled(Passing):
    """Its views are views of the inner tensor, and all else sees twice the inner values."""

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        if function.is_view:
            return super().__torch_dispatch__(function, types, arguments, keywords)
        return function(*tree_map_only(cls, lambda each: each.inner * 2, arguments), **keywords or {})


def wrapped(values):
    """A module with one parameter of each kind of wrapper, all with these values."""
    kinds = {"passing": Passing(values.clone()), "scaled": Scaled(values / 2)}
    return nn.ParameterDict({**kinds, "plain": values.clone()})


class Watching(torch.Tensor):
    """It sees every operation, and has a storage of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data):
        return torch.Tensor._make_subclass(cls, data)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        with torch._C._DisableTorchDispatch():
            result = function(*arguments, **keywords or {})
            return cls(result) if function is torch.ops.aten.detach.default else result
