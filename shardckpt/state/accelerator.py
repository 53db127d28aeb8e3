"""An accelerate Accelerator as entries of a target, and every use of its private attributes."""

from dataclasses import dataclass
from typing import Any

from shardckpt.errors import UnsupportedError
from shardckpt.state.deepspeed_private import is_engine
from shardckpt.state.torch_private import is_instance
from shardckpt.text import log


def is_accelerator(value: object) -> bool:
    return is_instance(value, "accelerate.accelerator", "Accelerator")


def bare_optimizer(optimizer: Any) -> Any:
    return optimizer.optimizer if is_instance(optimizer, "accelerate.optimizer", "AcceleratedOptimizer") else optimizer


@dataclass(eq=False)
class _Counters:
    accelerator: Any

    def state_dict(self) -> dict[str, Any]:
        if self.accelerator.step % self.accelerator.gradient_accumulation_steps:
            log.warning("This save is in the middle of gradient accumulation, so a resumed run will not be exact.")
        return {"step": self.accelerator.step, "epochs": [loader.iteration for loader in self.accelerator._dataloaders]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.accelerator.step = state["step"]
        for loader, epoch in zip(self.accelerator._dataloaders, state["epochs"], strict=False):
            loader.set_epoch(epoch)


def expand(accelerator: Any) -> dict[str, Any]:
    """What save_state covers. The first of a kind is `model`, the second `model_1`, and so on."""
    if accelerator.distributed_type in ("MEGATRON_LM", "XLA"):
        raise UnsupportedError(f"accelerate's {accelerator.distributed_type} is not supported. Use save_state().")
    if accelerator._save_model_state_pre_hook or accelerator._load_model_state_pre_hook:
        log.warning("The accelerator's save and load hooks are not run; its models are saved and loaded whole.")
    engines = [model for model in accelerator._models if is_engine(model)]
    in_engines = [engine.lr_scheduler for engine in engines]
    kinds = {
        "model": accelerator._models,
        "optimizer": [] if engines else accelerator._optimizers,
        "scheduler": [each.scheduler for each in accelerator._schedulers if each.scheduler not in in_engines],
        "data": [each for each in accelerator._dataloaders if getattr(each, "use_stateful_dataloader", False)],
        "scaler": [accelerator.scaler] if accelerator.scaler is not None else [],
        "custom": accelerator._custom_objects,
        "accelerator": [_Counters(accelerator)],
    }
    return {f"{kind}_{at}" if at else kind: each for kind, objects in kinds.items() for at, each in enumerate(objects)}
