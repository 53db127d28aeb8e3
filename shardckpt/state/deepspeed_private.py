"""Every use of DeepSpeed's internals. DeepSpeed itself is never imported."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardckpt.errors import UnsupportedError
from shardckpt.format.boxes import Shape
from shardckpt.state.torch_private import is_instance

COUNTERS = ("global_steps", "global_samples", "skipped_steps")
LOSS_SCALE_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Partition(NamedTuple):
    shape: Shape
    start: int
    stop: int
    flat: torch.Tensor


class Stretch(NamedTuple):
    """Elements start..stop of a parameter lie at `offset` in a master. It may be empty."""

    parameter: Any
    start: int
    stop: int
    offset: int


class Master(NamedTuple):
    """This rank's flat fp32 copy of some parameters, which is what the optimizer steps."""

    tensor: torch.Tensor
    stepped_by: torch.optim.Optimizer
    group: int
    sharded: bool
    stretches: list[Stretch]


def is_engine(value: object) -> bool:
    return is_instance(value, "deepspeed.runtime.engine", "DeepSpeedEngine")


def has_hidden_master(parameter: torch.Tensor) -> bool:
    """Whether a ZeRO optimizer will overwrite this parameter from its own copy."""
    return hasattr(parameter, "_hp_mapping") or hasattr(parameter, "_z3_optimizer")


def shape_of(parameter: Any) -> Shape:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def stage3_partition(parameter: Any) -> Partition | None:
    flat = getattr(parameter, "ds_tensor", None)
    if flat is None:
        return None
    if flat.numel() < flat.ds_numel or hasattr(flat, "ds_quant_scale"):
        raise UnsupportedError("DeepSpeed parameters that are on NVMe or quantized by ZeRO++ are not supported.")
    start = min(torch.distributed.get_rank(parameter.ds_process_group) * flat.ds_numel, parameter.ds_numel)
    return Partition(shape_of(parameter), start, min(start + flat.ds_numel, parameter.ds_numel), flat)


def refuse_unsupported(engine: Any) -> None:
    zero = engine._config.zero_config
    offloads = (zero.offload_optimizer, zero.offload_param)
    wrapper = type(engine.optimizer).__name__
    quantized = (zero.zero_quantized_weights, zero.zero_quantized_nontrainable_weights, zero.zero_quantized_gradients)
    features = {
        "MoE": engine.has_moe_layers,
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": engine.mp_world_size > 1 or engine.autotp_size() > 1,
        "NVMe offload": any(offload is not None and offload.device == "nvme" for offload in offloads),
        "ZeRO++": zero.zero_hpz_partition_size > 1 or any(quantized),
        "MiCS": getattr(zero, "mics_shard_size", 0) > 0,
        "ZenFlow": getattr(engine, "zenflow", False),
        "DeepCompile": engine.is_deepcompile_enabled(),
        "Muon": any(group.get("use_muon") for group in getattr(basic_optimizer(engine), "param_groups", ())),
        "curriculum learning": engine.curriculum_learning_enabled(),
        "random-LTD": engine.random_ltd_enabled(),
        wrapper: engine.optimizer is not engine.basic_optimizer and wrapper not in (*_MASTERS, *_NO_OPTIMIZER),
    }
    if used := [name for name, is_used in features.items() if is_used]:
        raise UnsupportedError(
            f"DeepSpeed's {' and '.join(used)} is not supported, as part of its state would be left out. "
            "Use engine.save_checkpoint() and engine.load_checkpoint() for this engine."
        )


def basic_optimizer(engine: Any) -> Any:
    """The torch optimizer under DeepSpeed's wrapper, or None."""
    basic = getattr(engine.optimizer, "optimizer", engine.optimizer)
    return basic if isinstance(basic, torch.optim.Optimizer) and type(basic).__name__ != "DummyOptim" else None


def masters(engine: Any) -> list[Master] | None:
    """None where the optimizer steps the parameters themselves."""
    find = _MASTERS.get(type(engine.optimizer).__name__)
    return list(find(engine.optimizer)) if find and basic_optimizer(engine) else None


def _flat_masters(wrapper: Any, groups: Any, flats: Any, tensors: Any, process_groups: Any) -> Iterator[Master]:
    for number, (parameters, flat, master) in enumerate(zip(groups, flats, tensors, strict=True)):
        first = torch.distributed.get_rank(process_groups[number]) * master.numel() if process_groups else 0
        stretches = []
        for parameter in parameters:
            # DeepSpeed's own mappings are wrong under round-robin gradients; where the data lies never is.
            position = parameter.storage_offset() - flat.storage_offset()
            if parameter.numel() and parameter.untyped_storage().data_ptr() != flat.untyped_storage().data_ptr():
                raise UnsupportedError("A parameter no longer lies in DeepSpeed's flat buffer: its .data was replaced.")
            start, stop = (min(max(at - position, 0), parameter.numel()) for at in (first, first + master.numel()))
            stretches.append(Stretch(parameter, start, stop, position + start - first if start < stop else 0))
        yield Master(master, wrapper.optimizer, number, bool(process_groups), stretches)


def _stage3_masters(wrapper: Any) -> Iterator[Master]:
    for number, (parameters, master) in enumerate(
        zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True)
    ):
        stretches, offset = [], 0
        for parameter in parameters:
            partition = stage3_partition(parameter)
            assert partition
            stretches.append(Stretch(parameter, partition.start, partition.stop, offset))
            offset += parameter.ds_tensor.ds_numel
        yield Master(
            master, wrapper._sub_group_optimizer(number), wrapper.sub_group_to_group_id[number], True, stretches
        )


def _unfused_masters(wrapper: Any) -> Iterator[Master]:
    for number, (parameters, tensors) in enumerate(zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)):
        for parameter, master in zip(parameters, tensors, strict=True):
            if not master.is_contiguous():
                raise UnsupportedError("DeepSpeed stage 0 with channels-last 16-bit parameters is not supported.")
            yield Master(master, wrapper.optimizer, number, False, [Stretch(parameter, 0, parameter.numel(), 0)])


_MASTERS: dict[str, Any] = {
    "DeepSpeedZeroOptimizer": lambda o: _flat_masters(
        o, o.bit16_groups, o.bit16_groups_flat, o.single_partition_of_fp32_groups, o.real_dp_process_group
    ),
    "BF16_Optimizer": lambda o: _flat_masters(
        o, o.bf16_groups, o.bf16_groups_flat, o.fp32_groups_flat_partition, o.real_dp_process_group
    ),
    "FP16_Optimizer": lambda o: _flat_masters(o, o.fp16_groups, o.fp16_groups_flat, o.fp32_groups_flat, None),
    "FP16_UnfusedOptimizer": _unfused_masters,
    "DeepSpeedZeroOptimizer_Stage3": _stage3_masters,
}
_NO_OPTIMIZER = ("NoneType", "DeepSpeedZeRoOffload")


def dynamic_loss_scaler(engine: Any) -> Any:
    wrapper = engine.optimizer
    scaler = getattr(wrapper, "loss_scale_config", None) or getattr(wrapper, "loss_scaler", None)
    return scaler if getattr(scaler, "dynamic", False) or getattr(scaler, "dynamic_loss_scale", False) else None


def refresh_after_load(engine: Any) -> None:
    """Drops whatever the engine derived from the state that was replaced. Collective under stage 3."""
    wrapper = engine.optimizer
    if hasattr(wrapper, "partition_all_parameters"):
        wrapper.partition_all_parameters()
    elif engine.zero_optimization_partition_weights():
        wrapper.checkpoint_event_prologue()
        wrapper.checkpoint_event_epilogue()
    if hasattr(wrapper, "_hp_optimizer_states_linked"):
        wrapper._hp_optimizer_states_linked = False
        if wrapper.optimizer.state:
            wrapper._lazy_init_hp_params_optimizer_state()


def pending_micro_steps(engine: Any) -> int:
    """Micro-batches whose gradients have been accumulated and not yet applied."""
    if engine._is_gradient_accumulation_boundary is not None:  # the caller, often accelerate, decides
        return 0 if engine._is_gradient_accumulation_boundary else 1
    return engine.micro_steps % engine.gradient_accumulation_steps()
