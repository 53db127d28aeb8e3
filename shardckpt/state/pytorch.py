"""torch's modules, optimizers and tensors, and every use of their private attributes."""

import sys
from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import nn

from shardckpt.errors import UnsupportedError

_WRAPPED_CHILD = {
    ("torch.nn.parallel.distributed", "DistributedDataParallel"): "module",
    ("torch.nn.parallel.data_parallel", "DataParallel"): "module",
    ("torch._dynamo.eval_frame", "OptimizedModule"): "_orig_mod",
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper"): "_checkpoint_wrapped_module",
    ("torch.distributed.fsdp", "FullyShardedDataParallel"): "_fsdp_wrapped_module",
    ("lightning.fabric.wrappers", "_FabricModule"): "_original_module",
    ("lightning_fabric.wrappers", "_FabricModule"): "_original_module",
}
WRAPPER_NAMES = frozenset((*_WRAPPED_CHILD.values(), "_forward_module"))
NAMES_LEFT_OUT_OF_KEYS = ("_checkpoint_wrapped_module", "_original_module")
_RENAMING_HOOKS = "torch.nn.utils.parametrizations"
# The load hooks of torch's wrappers only rename keys or reshard.
_WRAPPERS_HOOKS = ("torch.distributed.", "torch._dynamo.")
# Where torch's and torchdata's loaders look up the function that a worker process runs.
WORKER_LOOP_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.stateful_dataloader")
WORKER_LOOP = "_worker_loop"
SCHEDULER_KEYS_BY_GROUP = (
    "base_lrs",
    "_last_lr",
    "min_lrs",
    "max_lrs",
    "lr_lambdas",
    "base_momentums",
    "max_momentums",
)
INNER_SCHEDULERS_KEY = "_schedulers"


def is_instance(value: object, module: str, name: str) -> bool:
    """isinstance, without importing the class: if nobody has, there are no instances."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def wrapped_child(module: nn.Module) -> str | None:
    """The attribute under which a wrapper keeps the real module."""
    if module._modules:
        for (package, name), child in _WRAPPED_CHILD.items():
            if child in module._modules and is_instance(module, package, name):
                return child
    return None


def classes_in(module: nn.Module) -> set[type]:
    return set(map(type, layers_of(module)))


def layers_of(module: nn.Module) -> list[nn.Module]:
    """Quicker than modules(), which makes every name."""
    parts, seen = [module], {id(module), id(None)}
    for part in parts:
        for child in part._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                parts.append(child)  # type: ignore[arg-type]
    return parts


def submodules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def own_tensors(module: nn.Module) -> Iterable[tuple[str, Any]]:
    parameters, buffers = module._parameters, module._buffers
    return chain(parameters.items(), buffers.items()) if buffers else parameters.items()


def with_tensors(module: nn.Module, tensors: dict[str, torch.Tensor]) -> dict[str, dict[str, Any]]:
    """The attributes that it would have, with these in the place of its own parameters and buffers."""
    own: dict[str, dict[str, Any]] = {"_parameters": module._parameters, "_buffers": module._buffers}
    return {kind: {name: tensors.get(name, each) for name, each in found.items()} for kind, found in own.items()}


def defining_module(hook: Any) -> str:
    return getattr(getattr(hook, "hook", hook), "__module__", None) or ""


def overrides_load_state_dict(module: nn.Module) -> bool:
    return getattr(module.load_state_dict, "__func__", None) is not nn.Module.load_state_dict


def transforms_on_load(module: nn.Module) -> bool:
    """Whether loading may do anything to the values of this module or its children but copy them."""
    if not defining_module(module._load_from_state_dict).startswith("torch.nn.modules."):
        return True
    harmless = (*_WRAPPERS_HOOKS, _RENAMING_HOOKS)
    return not all(defining_module(hook).startswith(harmless) for hook in module._load_state_dict_pre_hooks.values())


def renames_old_names(module: nn.Module) -> bool:
    """True under weight_norm, whose hook only takes the names that its predecessor saved."""
    return any(defining_module(hook) == _RENAMING_HOOKS for hook in module._load_state_dict_pre_hooks.values())


def adapts_old_names(module: nn.Module) -> bool:
    """True of torch's own layers that fill in or drop the entries of an older version, as BatchNorm does."""
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict


def may_forgive_names(module: nn.Module) -> bool:
    """Whether it has a hook that is shown the missing and unexpected names, and may strike some out."""
    hooks = module._load_state_dict_post_hooks.values()
    return not all(defining_module(hook).startswith(_WRAPPERS_HOOKS) for hook in hooks)


def has_post_load_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_post_hooks)


def declared_safe(type_name: str) -> Any:
    """The tensor subclass of that name, if the program has told torch.load that it is safe to rebuild."""
    for entry in torch.serialization.get_safe_globals():
        if isinstance(entry, type) and issubclass(entry, torch.Tensor) and hasattr(entry, "__tensor_unflatten__"):
            if f"{entry.__module__}.{entry.__qualname__}" == type_name:
                return entry
    return None


def is_plain_loader(value: object) -> bool:
    return isinstance(value, torch.utils.data.DataLoader) and not hasattr(value, "state_dict")


def takes_optimizer_hooks(value: object) -> bool:
    """False for a wrapper that is an optimizer only by its class, and never ran the constructor."""
    return isinstance(value, torch.optim.Optimizer) and "_optimizer_state_dict_post_hooks" in vars(value)


def optimizer_has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return any(getattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks", None) for when in ("pre", "post"))


def is_running_statistic(key: object) -> bool:
    """Whether that entry of a state dict is a buffer of one of torch's normalization layers."""
    return type(key) is str and key.rpartition(".")[2] in ("running_mean", "running_var", "num_batches_tracked")


def module_versions(state_dict: Any) -> dict[str, Any] | None:
    versions = getattr(state_dict, "_metadata", None)
    return dict(versions) if isinstance(versions, dict) else None


def is_module_state(node: object) -> bool:
    return type(node) is OrderedDict and module_versions(node) is not None


def is_scheduler_state(state: dict[Any, Any]) -> bool:
    return "_last_lr" in state or ("last_epoch" in state and "base_lrs" in state)


def is_scaler_state(state: dict[Any, Any]) -> bool:
    return "_growth_tracker" in state


def is_alias(tensor: torch.Tensor) -> bool:
    """Whether it was detached from a tensor that is still there, as the entries of a state_dict() are."""
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor._base is not None:
        return False
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2  # the tensor, and the object just made


def set_module_versions(state_dict: Any, versions: Any) -> None:
    state_dict._metadata = versions


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def coo_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor._indices(), tensor._values()]


def quantized(data: torch.Tensor, scale: Any, zero_point: Any, axis: int | None) -> torch.Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(data, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(data, scale, zero_point, axis)


def default_store() -> Any:
    if not has_a_store():
        raise UnsupportedError(
            "The ranks agree through torch.distributed's store, and the MPI backend has none. Start the job with "
            "init_process_group('gloo' or 'nccl', init_method='tcp://HOST:PORT', rank=, world_size=), or pass "
            "alone=True on one rank. A DataLoader needs only seed=."
        )
    return torch.distributed.distributed_c10d._get_default_store()


def has_a_store() -> bool:
    """In the place of one, MPI has an object of the base class, whose every call fails."""
    store = torch.distributed.distributed_c10d._get_default_store()
    while isinstance(store, torch.distributed.PrefixStore):
        store = store.underlying_store
    return type(store) is not torch.distributed.Store


def device_types_of(group: Any) -> list[str]:
    """Those whose tensors the group's collectives take."""
    return [device.type for device in group._device_types]


def tensor_recipe(arguments: tuple[Any, ...], dtype: torch.dtype | None) -> tuple[Any, tuple[Any, ...]]:
    """How torch.load rebuilds a tensor. Newer dtypes have no storage class, so they are named apart."""
    if dtype:
        return torch._utils._rebuild_tensor_v3, (*arguments, dtype)
    return torch._utils._rebuild_tensor_v2, arguments


def storage_contents(storage: Any) -> tuple[type, int, torch.Tensor]:
    """A typed storage's class as pickled, its number of elements, and its bytes."""
    data = torch.empty(0, dtype=torch.uint8).set_(storage._untyped_storage)
    return getattr(torch, storage._pickle_storage_type()), storage._size(), data
