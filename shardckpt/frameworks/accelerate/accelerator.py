"""An accelerate Accelerator as entries of a target."""

from dataclasses import dataclass
from typing import Any

from shardckpt.errors import UnsupportedError
from shardckpt.frameworks.accelerate.hooks import HOOKS, StateHooks, has_hooks
from shardckpt.frameworks.deepspeed.engine import is_engine
from shardckpt.state.pytorch import is_instance
from shardckpt.text import log


def is_accelerator(value: object) -> bool:
    return is_instance(value, "accelerate.accelerator", "Accelerator")


def is_accumulating(accelerator: Any) -> bool:
    return bool(accelerator.step % accelerator.gradient_accumulation_steps)


@dataclass(eq=False)
class Counters:
    accelerator: Any

    def state_dict(self) -> dict[str, Any]:
        if is_accumulating(self.accelerator):
            log.warning("This save is in the middle of gradient accumulation, so a resumed run will not be exact.")
        return {"step": self.accelerator.step, "loaders": list(map(_shuffling, self.accelerator._dataloaders))}

    def problem_with(self, state: Any) -> str | None:
        is_ours = isinstance(state, dict) and state.keys() >= {"step", "loaders"}
        return None if is_ours else "the saved state is not an Accelerator's"

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.accelerator.step = state["step"]
        for loader, saved in zip(self.accelerator._dataloaders, state["loaders"], strict=False):
            loader.set_epoch(saved["epoch"])
            if saved["seed"] is not None:
                loader.get_sampler().initial_seed = saved["seed"]


def _shuffling(loader: Any) -> dict[str, Any]:
    # The epoch is counted only once the loop asks for a batch after the last.
    at_last_batch = loader.end_of_dataloader and loader.gradient_state.active_dataloader is loader
    sampler = loader.get_sampler() if loader.batch_sampler is not None else None
    return {"epoch": loader.iteration + at_last_batch, "seed": getattr(sampler, "initial_seed", None)}


def bare_loader(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)


def entries(accelerator: Any) -> dict[str, Any]:
    """What save_state covers. The first of a kind is `model`, the second `model_1`, and so on."""
    if accelerator.distributed_type in ("MEGATRON_LM", "XLA"):
        raise UnsupportedError(f"accelerate's {accelerator.distributed_type} is not supported. Use save_state().")
    engines = [model for model in accelerator._models if is_engine(model)]
    in_engines = [engine.lr_scheduler for engine in engines]
    kinds = {
        "model": accelerator._models,
        "optimizer": [] if engines else accelerator._optimizers,
        "scheduler": [each.scheduler for each in accelerator._schedulers if each.scheduler not in in_engines],
        "accelerator": [Counters(accelerator)],  # before the loaders, whose order depends on it
        "data": [each for each in accelerator._dataloaders if getattr(each, "use_stateful_dataloader", False)],
        "scaler": [accelerator.scaler] if accelerator.scaler is not None else [],
        "custom": accelerator._custom_objects,
        HOOKS: [StateHooks(accelerator)] if has_hooks(accelerator) else [],
    }
    return {f"{kind}_{at}" if at else kind: each for kind, objects in kinds.items() for at, each in enumerate(objects)}
