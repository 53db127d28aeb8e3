"""FSDP1's flat parameters as the parameters that they were made of, and every use of its private attributes.

Nothing here is a collective: each rank describes the stretch of each parameter that lies in its own shard.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from shardckpt.errors import UnsupportedError, UsageError
from shardckpt.format.boxes import Shape
from shardckpt.format.values import Path
from shardckpt.host.tensors import Holders
from shardckpt.state import pytorch
from shardckpt.state.framework import Framework, StandIns
from shardckpt.state.optimizers.flat import FlatOptimizer
from shardckpt.state.optimizers.kinds import name_of
from shardckpt.state.optimizers.masters import Master, Stretch
from shardckpt.state.temporary import Changes, with_changes_undone
from shardckpt.state.tensors.axis_orders import order_of_strides
from shardckpt.state.tensors.kinds import Placement, TensorKind
from shardckpt.text import shown

T = TypeVar("T")
MARKS = ("_is_flat_param", "_fsdp_flattened")
_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


class _StandIn(nn.Parameter):
    """An empty parameter in the place of one that FSDP has flattened."""

    stepped: torch.Tensor  # what an optimizer knows it by, and where this rank's share of it is
    stretch: Stretch
    replica_group: int
    copy: int


class _Shard(Master):
    """An original parameter of which this rank has nothing gets no gradient, and so has no state to keep up."""

    def state(self) -> dict[str, Any]:
        return super().state() if self.tensor.numel() else {}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state if self.tensor.numel() else {})


def is_flattened(tensor: object) -> bool:
    return any(getattr(tensor, mark, False) for mark in MARKS)


class _FlattenedKind(TensorKind):
    marks = MARKS

    def matches(self, tensor: object) -> bool:
        return type(tensor) is _StandIn

    def shape(self, tensor: Any) -> Shape:
        return tensor.stretch.shape

    def placement(self, tensor: Any, path: Path) -> Placement:
        return tensor.stretch.placement_in(tensor.stepped.detach())

    def holders(self, tensor: Any, usual: Holders) -> Holders:
        return usual._replace(replica_group=tensor.replica_group, copy=tensor.copy)


class Units(StandIns):
    """The FSDP units in one module."""

    def __init__(self, wrappers: list[Any]) -> None:
        self._wrappers = wrappers
        self._places: dict[nn.Module, dict[str, _StandIn]] = {}
        self.stand_ins: list[_StandIn] = []
        for wrapper in self._wrappers:
            if wrapper.training_state.name == "SUMMON_FULL_PARAMS":
                raise UsageError("Save and load outside summon_full_params(): nothing has to be gathered for it.")
            if wrapper._handle:
                self._add(wrapper._handle, *_holders_of(wrapper))

    def _add(self, handle: Any, replica_group: int, copy: int) -> None:
        flat = handle.flat_param
        if any(extension is not None for extension in flat._param_extensions):
            raise UnsupportedError("FSDP1 over tensor parallelism is not supported. Use FSDP2, or save through DCP.")
        if hasattr(flat, "_local_shard"):  # a forward pass may have left a whole copy, which a load would outdate
            handle.reshard(handle.uses_sharded_strategy)
            handle.post_reshard()
            handle._prefetched = False
        for number, (name, module, _) in enumerate(flat._param_infos):
            stand_in = _stand_in(flat, number)
            self.stand_ins.append(stand_in)
            stand_in.replica_group, stand_in.copy = replica_group, copy
            self._places.setdefault(module, {})[name] = stand_in
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            self._places.setdefault(module, {})[name] = self._places[first_module][first_name]

    def during(self, work: Callable[[], T]) -> T:
        """Meanwhile the modules have stand-ins for parameters, and their state dicts gather nothing."""

        def unflatten_and_work(changes: Changes) -> T:
            for wrapper in self._wrappers:
                for name in _HOOKS:
                    others = (item for item in vars(wrapper)[name].items() if not _is_fsdps(item[1]))
                    changes.set(wrapper, name, type(vars(wrapper)[name])(others))
            for module in dict.fromkeys((*self._places, *(wrapper.module for wrapper in self._wrappers))):
                kept = {name: each for name, each in module._parameters.items() if name != "_flat_param"}
                changes.set(module, "_parameters", kept | self._places.get(module, {}))
            return work()

        return with_changes_undone(unflatten_and_work)


def _holders_of(wrapper: Any) -> tuple[int, int]:
    """The lowest of all ranks that train this unit together, and of those that share one copy of it."""
    ranks = torch.distributed
    lowest = min(ranks.get_process_group_ranks(wrapper.process_group))
    if (across := getattr(wrapper, "_inter_node_pg", None)) is None:
        return lowest, lowest if wrapper._handle.uses_sharded_strategy else ranks.get_rank()
    # Under hybrid sharding the ranks are a grid, of which this one knows its row and its column.
    return lowest + min(ranks.get_process_group_ranks(across)) - ranks.get_rank(), lowest


def _is_fsdps(hook: Any) -> bool:
    return pytorch.defining_module(hook).startswith("torch.distributed.fsdp")


def _stand_in(flat: Any, number: int) -> _StandIn:
    shape, share = tuple(flat._shapes[number]), flat._shard_param_infos[number]
    stepped = flat if flat._params is None else flat._params[number]
    stand_in = _StandIn(flat.new_empty(0), stepped.requires_grad)
    start, stop = (share.intra_param_start_idx, share.intra_param_end_idx + 1) if share.in_shard else (0, 0)
    offset = share.offset_in_shard if share.in_shard and stepped is flat else 0
    # FSDP keeps a channels-last layout.
    order = None if flat._contiguities[number] else order_of_strides(flat._strides[number])
    stand_in.stepped = stepped
    stand_in.stretch = Stretch(stand_in, shape, start, stop, offset, is_the_weight=True, order=order)
    return stand_in


def steps_shards(optimizer: Any) -> bool:
    """It looks into `__dict__`, which is quicker than getattr: every save asks this of every parameter."""
    if "torch.distributed.fsdp" not in sys.modules or not isinstance(optimizer, torch.optim.Optimizer):
        return False
    marks = frozenset(MARKS)
    return any(not marks.isdisjoint(each.__dict__) for group in optimizer.param_groups for each in group["params"])


def flat_optimizer(optimizer: Any, units: Iterable[Units], path: Path) -> FlatOptimizer:
    stretches: dict[int, list[Stretch]] = {}
    for stand_in in (stand_in for each in units for stand_in in each.stand_ins):
        stretches.setdefault(id(stand_in.stepped), []).append(stand_in.stretch)
    masters: list[Master] = []
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if is_flattened(parameter) and id(parameter) not in stretches:
                raise UsageError(f"{shown(path)} steps the shards of an FSDP model. Put that model in the target too.")
            whole = [Stretch(parameter, tuple(parameter.shape), 0, parameter.numel(), 0, is_the_weight=True)]
            own = stretches.get(id(parameter), whole)
            masters.append(_Shard(parameter, optimizer, number, own is not whole, own))
    return FlatOptimizer(masters, optimizer.param_groups, name_of(optimizer), has_copies=False)


class Fsdp1(Framework):
    tensor_kinds = (_FlattenedKind(),)

    def stand_ins(self, module: nn.Module) -> StandIns | None:
        kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
        if not kind or not any(issubclass(each, kind) for each in pytorch.classes_in(module)):
            return None
        return Units([each for each in module.modules() if isinstance(each, kind)])

    def optimizer(self, optimizer: Any, stand_ins: Sequence[StandIns], path: Path) -> Any:
        units = [each for each in stand_ins if isinstance(each, Units)]
        return flat_optimizer(optimizer, units, path) if steps_shards(optimizer) else optimizer

    def check_tensor(self, tensor: torch.Tensor, path: Path) -> None:
        if is_flattened(tensor):
            raise UnsupportedError(f"{shown(path)} is a shard of an FSDP model. Put the whole model in the target.")
