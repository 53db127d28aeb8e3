"""An engine as the entries of a target."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch

from shardckpt.errors import UnsupportedError
from shardckpt.frameworks.deepspeed import zenflow
from shardckpt.frameworks.deepspeed.engine_state import EngineState
from shardckpt.frameworks.deepspeed.masters import FINDERS
from shardckpt.frameworks.deepspeed.versions import USE_STOCK, internals
from shardckpt.state.optimizers.flat import FlatOptimizer
from shardckpt.state.pytorch import is_instance
from shardckpt.state.tensors import subclasses

_NO_OPTIMIZER = ("NoneType", "DeepSpeedZeRoOffload")


def is_engine(value: object) -> bool:
    return is_instance(value, "deepspeed.runtime.engine", "DeepSpeedEngine")


@internals()
def entries(engine: Any) -> dict[str, Any]:
    """The engine as `model`, `optimizer`, `scheduler` and `engine`."""
    _refuse_untested(engine)
    if zenflow.overlaps_step(engine):
        zenflow.wait_for_steps(engine.optimizer)
    state = EngineState(engine)
    found: dict[str, Any] = {"model": engine.module}
    if (basic := _basic_optimizer(engine)) is not None:
        find_masters = FINDERS.get(type(engine.optimizer).__name__)
        found["optimizer"] = basic
        if find_masters:
            masters, kind = list(find_masters(engine.optimizer)), type(basic).__name__
            found["optimizer"] = FlatOptimizer(masters, basic.param_groups, kind, ordering=state.ordering)
    for parameter in _taken_as_elements(engine, found.get("optimizer")):
        subclasses.mark_as_plain(parameter)
    if engine.lr_scheduler is not None:
        found["scheduler"] = engine.lr_scheduler
    return {**found, "engine": state}


def _taken_as_elements(engine: Any, optimizer: Any) -> Iterable[torch.Tensor]:
    """The parameters that DeepSpeed has itself wrapped for FP8, or that it overwrites from masters."""
    quantization = getattr(engine._config, "quantization_config", None)
    if getattr(getattr(quantization, "torchao", None), "enabled", False):
        yield from (each for each in engine.module.parameters() if type(each).__module__.startswith("torchao."))
    if isinstance(optimizer, FlatOptimizer):
        yield from chain(*optimizer.parameters_by_group())


def aliases(engine: Any) -> list[Any]:
    """Objects that a caller may hold, and that the entries cover in another form."""
    return [engine.optimizer, engine.basic_optimizer]


def _refuse_untested(engine: Any) -> None:
    zero, wrapper = engine._config.zero_config, type(engine.optimizer).__name__
    quantized = (zero.zero_quantized_weights, zero.zero_quantized_nontrainable_weights, zero.zero_quantized_gradients)
    features = {
        "ZeRO++ quantization": any(quantized),
        "DeepCompile": hasattr(type(engine), "is_deepcompile_enabled") and engine.is_deepcompile_enabled(),
        wrapper: engine.optimizer is not engine.basic_optimizer and wrapper not in (*FINDERS, *_NO_OPTIMIZER),
    }
    if used := [name for name, is_used in features.items() if is_used]:
        raise UnsupportedError(
            f"DeepSpeed's {' and '.join(used)} is not supported, as part of its state could be left out. {USE_STOCK}"
        )


def _basic_optimizer(engine: Any) -> Any:
    """The torch optimizer under DeepSpeed's wrapper, or None."""
    wrapper = engine.optimizer
    basic = wrapper.optimizer if type(wrapper).__name__ in FINDERS else getattr(wrapper, "optimizer", wrapper)
    return basic if isinstance(basic, torch.optim.Optimizer) and type(basic).__name__ != "DummyOptim" else None
