"""Which part of the model a rank has under tensor, pipeline and expert parallelism."""

import sys
from typing import Any

import torch
from torch import nn

from shardckpt.errors import UnsupportedError
from shardckpt.frameworks.deepspeed import affine
from shardckpt.frameworks.deepspeed.model_part import ModelPart, Place, Spread
from shardckpt.frameworks.deepspeed.parameters import shape_of, splits
from shardckpt.frameworks.deepspeed.versions import USE_STOCK, internals
from shardckpt.state.pytorch import is_instance
from shardckpt.state.tensors.marks import Split

TIED = "tied_modules."
_AUTOTP_FACTS = "ds_autotp_universal_checkpoint_meta"
_AUTOEP_FACTS = "ds_autoep_uc_meta"
_AXES = {"LinearLayer": 0, "LinearAllreduce": 1}  # of the AutoTP layers that only cut, where they have no map yet
_ALONE = Place(0, 1)


def is_marked(tensor: torch.Tensor) -> bool:
    """The marks by which DeepSpeed itself tells a tensor-parallel slice."""
    return bool(getattr(tensor, "model_parallel", False) or getattr(tensor, "tensor_model_parallel", False))


def needs_engine(tensor: Any) -> bool:
    """Whether it is a ZeRO-3 partition of a slice, which would pass for a partition of the whole."""
    if not splits(tensor) or not (is_marked(tensor) or _is_expert(tensor)):
        return False
    return torch.distributed.get_world_size(tensor.ds_process_group) < torch.distributed.get_world_size()


def place_of(engine: Any) -> Place:
    # Ulysses calls its ranks model-parallel, but they hold the same model, and ZeRO splits it over all of them.
    if engine.mp_world_size == 1 or engine.seq_dp_world_size == torch.distributed.get_world_size():
        return _ALONE
    return Place(engine.mpu.get_model_parallel_rank(), engine.mp_world_size)


def expert_places(engine: Any) -> dict[str, Place]:
    names = {parameter.group_name for parameter in engine.module.parameters() if _is_expert(parameter)}
    return {name: _place_in(engine.expert_parallel_group[name]) for name in sorted(names)}


def model_part(engine: Any) -> ModelPart | None:
    place = place_of(engine)
    if place == _ALONE and not engine.has_moe_layers and not engine.pipeline_parallelism:
        return None
    spreads = _Spreads(engine, place)
    experts = expert_places(engine) if engine.has_moe_layers else {}
    numbers = {
        id(expert): experts[layer.expert_group_name].number * layer.num_local_experts + at
        for layer in engine.module.modules()
        if is_instance(layer, "deepspeed.moe.layer", "MoE") and layer.expert_group_name in experts
        for at, expert in enumerate(layer.deepspeed_moe.experts.deepspeed_experts)
    }
    prefixes = _layers_of_ties(engine.module) if engine.pipeline_parallelism else {}
    return ModelPart(engine.module, place, spreads.slice, experts, numbers, prefixes, spreads.of)


def _place_in(group: Any) -> Place:
    return Place(torch.distributed.get_rank(group), torch.distributed.get_world_size(group))


def _is_expert(tensor: torch.Tensor) -> bool:
    return not getattr(tensor, "allreduce", True)


def _layers_of_ties(pipeline: Any) -> dict[str, list[str]]:
    """DeepSpeed's files hold a tied module under the number of each layer that uses it. This stage's come first."""
    numbers = sorted(range(len(pipeline._layer_specs)), key=lambda at: pipeline.stage_owner(at) != pipeline.stage_id)
    prefixes: dict[str, list[str]] = {}
    for number in numbers:
        if is_instance(spec := pipeline._layer_specs[number], "deepspeed.runtime.pipe.module", "TiedLayerSpec"):
            prefixes.setdefault(f"{TIED}{spec.key}.", []).append(f"{number}.")
    return prefixes


class _Spreads:
    def __init__(self, engine: Any, place: Place) -> None:
        self._engine, self.slice = engine, place
        self._has_stages = engine.pipeline_parallelism and engine.num_stages > 1
        self._stacks = {
            id(parameter)
            for layer in (engine.module.modules() if engine.has_moe_layers else ())
            if is_instance(layer, "deepspeed.module_inject.auto_ep_layer", "AutoEPMoELayer")
            for parameter in layer.experts.parameters()
        }
        questions = sys.modules["deepspeed.utils.bwc"]
        tensor_parallel = _ALONE
        if place != _ALONE:
            size = questions.bwc_tensor_model_parallel_world_size(engine.mpu)
            tensor_parallel = Place(questions.bwc_tensor_model_parallel_rank(engine.mpu), size)
        if engine.pipeline_parallelism:
            self.slice = tensor_parallel
        # Where no mark says what is split, or the parts are more than slices, equal names mean nothing.
        self._is_opaque = self.slice.total > 1 and (
            self.slice != tensor_parallel or not (self._has_stages or any(map(is_marked, engine.module.parameters())))
        )

    def of(self, name: str, tensor: Any) -> Spread:
        with internals():
            is_tied = self._has_stages and name.startswith(TIED)
            if id(tensor) in self._stacks:
                return Spread(self._split_of_stack(tensor), True)
            if self.slice.total == 1:
                return Spread(is_repeated=is_tied)
            if _is_expert(tensor) and self._ignores_slices(tensor.group_name):
                return Spread()
            mapping = getattr(tensor, _AUTOTP_FACTS, {}).get("conversion", {}).get("affine_map")
            if self._is_opaque:
                return Spread(None, True, is_tied)
            if affine.is_replicated(mapping) if mapping else not is_marked(tensor):
                return Spread(is_repeated=True)
            return Spread(self._split(tensor, mapping), True, is_tied)

    def _split_of_stack(self, tensor: Any) -> Split:
        """AutoEP holds a rank's experts in one tensor. Before it had a map of them, it dealt them out in order."""
        facts = getattr(tensor, _AUTOEP_FACTS, {})
        place = _place_in(self._engine.expert_parallel_group[tensor.group_name])
        if "affine_map" not in facts:
            return Split.even(0, shape_of(tensor), place)
        if (split := affine.split_in(facts["affine_map"], place.number, shape_of(tensor))) is None:
            raise UnsupportedError(f"AutoEP's map of its experts is of a kind that is not supported. {USE_STOCK}")
        return split

    def _ignores_slices(self, group: str) -> bool:
        """Without expert tensor parallelism, the experts are dealt out over the tensor-parallel ranks too."""
        engine = self._engine
        groups = (engine.expert_parallel_group[group], engine.expert_data_parallel_group[group])
        return _place_in(groups[0]).total * _place_in(groups[1]).total > engine.seq_dp_world_size

    def _split(self, tensor: Any, mapping: dict[str, Any] | None) -> Split | None:
        local, facts = shape_of(tensor), getattr(tensor, _AUTOTP_FACTS, {})
        if mapping:
            split = affine.split_in(mapping, self.slice.number, local)
            return split if split and split.shape == (facts["original_shape"] or split.shape) else None
        if getattr(tensor, "ds_is_replaced_module", False):
            layer: nn.Module = tensor.gather_params.__self__
            return self._even_split(local, _AXES.get(type(layer).__name__, -1), 1)
        # The first Megatron put a bias's stride in the place of the method.
        stride = getattr(tensor, "partition_stride", None) or vars(tensor).get("stride", 1)
        return self._even_split(local, getattr(tensor, "partition_dim", -1), stride)

    def _even_split(self, local: tuple[int, ...], axis: int, stride: int) -> Split | None:
        is_known = axis in range(len(local)) and not local[axis] % stride
        return Split.even(axis, local, self.slice, stride) if is_known else None
