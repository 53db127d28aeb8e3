"""A drop-in Hugging Face Trainer. It has no storage hook: `hooks` and `mixin` hold every use of its private methods.

A save (`saving`) has three parts. The Trainer's own `_save` writes the small files, with stand-ins for the weights
(`stand_ins`). Then the checkpoint is committed. Last, the first rank streams the weights out of it into the files that
the stock Trainer would have written (`export`). A resume (`choice`, `resume`) needs only the first two.
"""

from shardckpt.integrations.transformers.mixin import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
