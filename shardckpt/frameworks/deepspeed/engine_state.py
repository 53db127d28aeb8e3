"""What an engine has beside its model and optimizer: counters, the loss scale and its data schedules."""

from dataclasses import dataclass
from typing import Any

import torch

from shardckpt.frameworks.deepspeed import nvme, parallel, zenflow
from shardckpt.frameworks.deepspeed.masters import FINDERS
from shardckpt.frameworks.deepspeed.model_part import ModelPart, Place
from shardckpt.frameworks.deepspeed.parameters import splits
from shardckpt.frameworks.deepspeed.versions import internals
from shardckpt.state.framework import Engine
from shardckpt.text import log

COUNTERS = ("global_steps", "global_samples", "skipped_steps")
SCHEDULES = ("data_sampler", "random_ltd")
LOSS_SCALE_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter")
HYSTERESIS = "cur_hysteresis"  # which stage 0 lacks in older versions of DeepSpeed
WITHOUT_MOMENTS = "without_moments"
# The settings that decide which elements a rank's masters hold.
STAGE_3 = "stage 3"
ROUND_ROBIN = "round_robin_gradients"
DATA_FIRST = "use_data_before_expert_parallelism"


def partition_name(place: Place, kind: str = "", within: Place | None = None) -> str:
    """For the optimizer state in one of DeepSpeed's files, which only its own rank can use."""
    return f"mp{place}-{kind}{within}" if within else f"mp{place}"


@dataclass(eq=False)
class EngineState(Engine):
    engine: Any

    @property
    def step(self) -> int:
        return self.engine.global_steps

    @property
    def changes_weights_early(self) -> bool:
        return zenflow.is_used(self.engine)

    @internals()
    def model_part(self) -> ModelPart | None:
        return parallel.model_part(self.engine)

    @internals()
    def partition_names(self) -> list[str]:
        engine = self.engine
        place = parallel.place_of(engine)
        if group := getattr(engine.optimizer, "dp_process_group", None):
            return [partition_name(place, "dp", Place(torch.distributed.get_rank(group), engine.seq_dp_world_size))]
        experts = max(parallel.expert_places(engine).values(), key=lambda each: each.total, default=None)
        return [partition_name(place, "ep", experts)]

    @internals()
    def ordering(self) -> dict[str, bool]:
        engine, found = self.engine, {}
        if engine.zero_optimization() and engine.seq_dp_world_size > 1:
            found[STAGE_3] = engine.zero_optimization_partition_weights()
            found[ROUND_ROBIN] = bool(getattr(engine.optimizer, ROUND_ROBIN, False))
        places = parallel.expert_places(engine) if engine.has_moe_layers else {}
        if any(place.total > 1 < engine.expert_data_parallel_group[name].size() for name, place in places.items()):
            found[DATA_FIRST] = bool(engine._config.use_data_before_expert_parallel_)
        return found

    @internals()
    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: int(getattr(self.engine, name)) for name in COUNTERS}
        if scaler := self._loss_scaler():
            state["loss_scale"] = _loss_scale_of(scaler)
        state.update((name, helper.state_dict()) for name, helper in self._helpers().items())
        if self.is_accumulating():
            state["mid_accumulation"] = True
            log.warning(
                "This save is in the middle of gradient accumulation. Gradients are not saved, so a resumed run "
                "will not be exact: it starts the accumulation again. Save right after an optimizer step."
            )
        if zenflow.overlaps_step(self.engine):
            state[WITHOUT_MOMENTS] = True
            log.warning("With overlap_step, ZenFlow keeps Adam's moments in another process. They are not saved.")
        return state

    @internals()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in COUNTERS:
            setattr(self.engine, name, state.get(name, getattr(self.engine, name)))
        if not zenflow.is_used(self.engine):  # whose schedule needs this count to keep pace with one of its own
            self.engine.micro_steps = self.engine.global_steps * self.engine.gradient_accumulation_steps()
        if scaler := self._loss_scaler():
            for name, value in _loss_scale_of(scaler).items():
                setattr(scaler, name, state.get("loss_scale", {}).get(name, value))
        for name, helper in self._helpers().items():
            if state.get(name):
                helper.load_state_dict(state[name])
        if zenflow.is_used(self.engine):
            log.warning(
                "ZenFlow chooses its important columns afresh, as after load_checkpoint, so resuming is not exact."
            )
        if state.get(WITHOUT_MOMENTS) or zenflow.overlaps_step(self.engine):
            log.warning("Adam's moments are not restored: with overlap_step, ZenFlow keeps them in another process.")
        if state.get("mid_accumulation"):
            log.warning("This checkpoint was saved in the middle of gradient accumulation, so resuming is not exact.")

    def start_at(self, step: int | None) -> None:
        self.load_state_dict({} if step is None else {"global_steps": step})

    @internals()
    def refresh(self) -> None:
        wrapper = self.engine.optimizer
        if self.engine.zero_optimization_partition_weights():
            self._drop_gathered_parameters()
        if zenflow.overlaps_step(self.engine):
            zenflow.adopt_masters(wrapper, FINDERS[type(wrapper).__name__](wrapper))
        if hasattr(wrapper, "_lazy_init_hp_params_optimizer_state"):
            wrapper._hp_optimizer_states_linked = False
            if wrapper.optimizer.state:
                wrapper._lazy_init_hp_params_optimizer_state()

    def _drop_gathered_parameters(self) -> None:
        wrapper, parameters = self.engine.optimizer, list(filter(splits, self.engine.module.parameters()))
        nvme.write_back(parameters)
        has_optimizer = not hasattr(wrapper, "partition_all_parameters")
        if has_optimizer:
            wrapper.checkpoint_event_prologue()
        else:
            wrapper.partition_all_parameters()
        for parameter in parameters:
            # These are hpZ's second copies. DeepSpeed drops only those of trained parameters, and not in every version.
            parameter.ds_secondary_tensor = None
        if has_optimizer:
            wrapper.checkpoint_event_epilogue()

    def _loss_scaler(self) -> Any:
        """What holds a dynamic loss scale, or None. At stage 0 it is the wrapper itself before 0.19."""
        engine, wrapper = self.engine, self.engine.optimizer
        has_scale = hasattr(wrapper, "optimizer") and engine.fp16_enabled() and engine.dynamic_loss_scale()
        if not has_scale:
            return None
        return getattr(wrapper, "loss_scale_config", None) or getattr(wrapper, "loss_scaler", None) or wrapper

    def _helpers(self) -> dict[str, Any]:
        """The objects with a state dict that this engine uses."""
        engine, found = self.engine, {}
        # With torch_autocast in fp16, the engine or its ZeRO optimizer leaves the loss scale to a GradScaler.
        for value in (*vars(engine).values(), *getattr(engine.optimizer, "__dict__", {}).values()):
            if isinstance(value, torch.amp.GradScaler):
                found["autocast_scaler"] = value
        if engine.curriculum_learning_enabled() and engine.training_dataloader is not None:
            found["data_sampler"] = engine.training_dataloader.data_sampler
        if engine.random_ltd_enabled():
            found["random_ltd"] = engine.random_ltd_scheduler
        return found

    @internals()
    def is_accumulating(self) -> bool:
        """Whether there are gradients that no step has applied yet."""
        engine = self.engine
        if hasattr(type(engine), "managed_gradient_accumulation") and not engine.managed_gradient_accumulation():
            return bool(engine._unmanaged_backward_count)
        if zenflow.is_used(engine):  # whose intervals vary
            return bool(engine.micro_steps) and not (engine.was_step_applied() or engine.optimizer.overflow)
        if engine._is_gradient_accumulation_boundary is not None:  # the caller, often accelerate, decides
            return not engine._is_gradient_accumulation_boundary
        return bool(engine.micro_steps % engine.gradient_accumulation_steps())


def _loss_scale_of(scaler: Any) -> dict[str, Any]:
    names = (*LOSS_SCALE_FIELDS, HYSTERESIS) if hasattr(scaler, HYSTERESIS) else LOSS_SCALE_FIELDS
    return {name: getattr(scaler, name) for name in names}
