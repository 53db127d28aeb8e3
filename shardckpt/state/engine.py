"""A DeepSpeed engine as the entries `model`, `optimizer`, `scheduler` and `engine`."""

from dataclasses import dataclass
from typing import Any

from shardckpt.state import deepspeed_private
from shardckpt.state.deepspeed_private import COUNTERS, LOSS_SCALE_FIELDS, Master
from shardckpt.text import log


@dataclass(eq=False)
class EngineOptimizer:
    """An optimizer that steps flat masters in the place of the parameters."""

    masters: list[Master]
    param_groups: list[dict[str, Any]]

    def parameters_by_group(self) -> list[list[Any]]:
        groups: list[list[Any]] = [[] for _ in self.param_groups]
        for master in self.masters:
            groups[master.group] += [stretch.parameter for stretch in master.stretches]
        return groups


@dataclass(eq=False)
class EngineCounters:
    engine: Any

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: int(getattr(self.engine, name)) for name in COUNTERS}
        if scaler := deepspeed_private.dynamic_loss_scaler(self.engine):
            state["loss_scale"] = {name: getattr(scaler, name) for name in LOSS_SCALE_FIELDS}
        if deepspeed_private.pending_micro_steps(self.engine):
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
        if scaler := deepspeed_private.dynamic_loss_scaler(self.engine):
            for name in LOSS_SCALE_FIELDS:
                setattr(scaler, name, state.get("loss_scale", {}).get(name, getattr(scaler, name)))
        if state.get("mid_accumulation"):
            log.warning("This checkpoint was saved in the middle of gradient accumulation, so resuming is not exact.")


def expand_engine(engine: Any) -> dict[str, Any]:
    deepspeed_private.refuse_unsupported(engine)
    entries = {"model": engine.module}
    if (basic := deepspeed_private.basic_optimizer(engine)) is not None:
        masters = deepspeed_private.masters(engine)
        entries["optimizer"] = basic if masters is None else EngineOptimizer(masters, basic.param_groups)
    if engine.lr_scheduler is not None:
        entries["scheduler"] = engine.lr_scheduler
    return {**entries, "engine": EngineCounters(engine)}
