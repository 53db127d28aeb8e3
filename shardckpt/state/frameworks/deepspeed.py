"""DeepSpeed's engine and ZeRO's partitions, and every use of their internals. DeepSpeed itself is never imported."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shardckpt.errors import UnsupportedError
from shardckpt.format.boxes import Shape
from shardckpt.format.values import Path
from shardckpt.state.frameworks.neutral import Engine, FlatOptimizer, Master, Placement, Stretch, flat_parts
from shardckpt.state.frameworks.pytorch import is_instance
from shardckpt.text import log

MARKS = ("ds_tensor",)
COUNTERS = ("global_steps", "global_samples", "skipped_steps")
LOSS_SCALE_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class _Partition(NamedTuple):
    start: int
    stop: int
    flat: torch.Tensor


def is_engine(value: object) -> bool:
    return is_instance(value, "deepspeed.runtime.engine", "DeepSpeedEngine")


def has_hidden_master(parameter: torch.Tensor) -> bool:
    """Whether a ZeRO optimizer will overwrite this parameter from its own copy."""
    return hasattr(parameter, "_hp_mapping") or hasattr(parameter, "_z3_optimizer")


def splits(tensor: object) -> bool:
    """Whether this is a parameter of ZeRO-3, which is empty and has its data elsewhere."""
    return getattr(tensor, "ds_tensor", None) is not None


def shape_of(parameter: Any) -> Shape:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def placement(parameter: Any, path: Path) -> Placement:
    shape, (start, stop, flat) = shape_of(parameter), _partition(parameter)
    return Placement(shape, flat_parts(shape, start, stop, flat), flat)


def _partition(parameter: Any) -> _Partition:
    flat = parameter.ds_tensor
    if flat.numel() < flat.ds_numel or hasattr(flat, "ds_quant_scale"):
        raise UnsupportedError("DeepSpeed parameters that are on NVMe or quantized by ZeRO++ are not supported.")
    start = min(torch.distributed.get_rank(parameter.ds_process_group) * flat.ds_numel, parameter.ds_numel)
    return _Partition(start, min(start + flat.ds_numel, parameter.ds_numel), flat)


def entries(engine: Any) -> dict[str, Any]:
    """The engine as `model`, `optimizer`, `scheduler` and `engine`."""
    _refuse_unsupported(engine)
    found = {"model": engine.module}
    if (basic := _basic_optimizer(engine)) is not None:
        find_masters = _MASTERS.get(type(engine.optimizer).__name__)
        found["optimizer"] = (
            FlatOptimizer(list(find_masters(engine.optimizer)), basic.param_groups, type(basic).__name__)
            if find_masters
            else basic
        )
    if engine.lr_scheduler is not None:
        found["scheduler"] = engine.lr_scheduler
    return {**found, "engine": _EngineState(engine)}


def aliases(engine: Any) -> list[Any]:
    """Objects that a caller may hold, and that the entries cover in another form."""
    return [engine.optimizer, engine.basic_optimizer]


def _refuse_unsupported(engine: Any) -> None:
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
        "Muon": any(group.get("use_muon") for group in getattr(_basic_optimizer(engine), "param_groups", ())),
        "curriculum learning": engine.curriculum_learning_enabled(),
        "random-LTD": engine.random_ltd_enabled(),
        wrapper: engine.optimizer is not engine.basic_optimizer and wrapper not in (*_MASTERS, *_NO_OPTIMIZER),
    }
    if used := [name for name, is_used in features.items() if is_used]:
        raise UnsupportedError(
            f"DeepSpeed's {' and '.join(used)} is not supported, as part of its state would be left out. "
            "Use engine.save_checkpoint() and engine.load_checkpoint() for this engine."
        )


def _basic_optimizer(engine: Any) -> Any:
    """The torch optimizer under DeepSpeed's wrapper, or None."""
    basic = getattr(engine.optimizer, "optimizer", engine.optimizer)
    return basic if isinstance(basic, torch.optim.Optimizer) and type(basic).__name__ != "DummyOptim" else None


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
            offset = position + start - first if start < stop else 0
            stretches.append(Stretch(parameter, shape_of(parameter), start, stop, offset))
        yield Master(master, wrapper.optimizer, number, bool(process_groups), stretches)


def _stage3_masters(wrapper: Any) -> Iterator[Master]:
    for number, (parameters, master) in enumerate(
        zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True)
    ):
        stretches, offset = [], 0
        for parameter in parameters:
            start, stop, flat = _partition(parameter)
            # In fp32, ZeRO-3 can step the weights themselves.
            is_the_weight = flat.untyped_storage().data_ptr() == master.untyped_storage().data_ptr()
            stretches.append(Stretch(parameter, shape_of(parameter), start, stop, offset, is_the_weight))
            offset += parameter.ds_tensor.ds_numel
        yield Master(
            master, wrapper._sub_group_optimizer(number), wrapper.sub_group_to_group_id[number], True, stretches
        )


def _unfused_masters(wrapper: Any) -> Iterator[Master]:
    for number, (parameters, tensors) in enumerate(zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)):
        for parameter, master in zip(parameters, tensors, strict=True):
            if not master.is_contiguous():
                raise UnsupportedError("DeepSpeed stage 0 with channels-last 16-bit parameters is not supported.")
            stretch = Stretch(parameter, shape_of(parameter), 0, parameter.numel(), 0)
            yield Master(master, wrapper.optimizer, number, False, [stretch])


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


def _dynamic_loss_scaler(engine: Any) -> Any:
    wrapper = engine.optimizer
    scaler = getattr(wrapper, "loss_scale_config", None) or getattr(wrapper, "loss_scaler", None)
    return scaler if getattr(scaler, "dynamic", False) or getattr(scaler, "dynamic_loss_scale", False) else None


def _autocast_scaler(engine: Any) -> Any:
    """With torch_autocast in fp16, stage 0 leaves the loss scale to a GradScaler of torch's."""
    return getattr(engine, "torch_autocast_z0_gradscaler", None)


def _pending_micro_steps(engine: Any) -> int:
    """Micro-batches whose gradients have been accumulated and not yet applied."""
    if engine._is_gradient_accumulation_boundary is not None:  # the caller, often accelerate, decides
        return 0 if engine._is_gradient_accumulation_boundary else 1
    return engine.micro_steps % engine.gradient_accumulation_steps()


@dataclass(eq=False)
class _EngineState(Engine):
    engine: Any

    @property
    def step(self) -> int:
        return self.engine.global_steps

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: int(getattr(self.engine, name)) for name in COUNTERS}
        if scaler := _dynamic_loss_scaler(self.engine):
            state["loss_scale"] = {name: getattr(scaler, name) for name in LOSS_SCALE_FIELDS}
        if scaler := _autocast_scaler(self.engine):
            state["autocast_scaler"] = scaler.state_dict()
        if _pending_micro_steps(self.engine):
            state["mid_accumulation"] = True
            log.warning(
                "This save is in the middle of gradient accumulation. Gradients are not saved, so a resumed run "
                "will not be exact: it starts the accumulation again. Save right after an optimizer step."
            )
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in COUNTERS:
            setattr(self.engine, name, state.get(name, getattr(self.engine, name)))
        self.engine.micro_steps = self.engine.global_steps * self.engine.gradient_accumulation_steps()
        if scaler := _dynamic_loss_scaler(self.engine):
            for name in LOSS_SCALE_FIELDS:
                setattr(scaler, name, state.get("loss_scale", {}).get(name, getattr(scaler, name)))
        if (scaler := _autocast_scaler(self.engine)) and state.get("autocast_scaler"):
            scaler.load_state_dict(state["autocast_scaler"])
        if state.get("mid_accumulation"):
            log.warning("This checkpoint was saved in the middle of gradient accumulation, so resuming is not exact.")

    def start_at(self, step: int | None) -> None:
        self.load_state_dict({} if step is None else {"global_steps": step})

    def refresh(self) -> None:
        engine = self.engine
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
