"""A drop-in Hugging Face Trainer. It has no storage hook: `hooks` and `mixin` hold every use of its private methods."""

from shardckpt.integrations.transformers.mixin import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
