"""DeepSpeed's engine and ZeRO's partitions, and every use of their internals. DeepSpeed itself is never imported."""

from shardckpt.state.frameworks.deepspeed.engine import aliases, entries, is_engine
from shardckpt.state.frameworks.deepspeed.parallel import needs_engine
from shardckpt.state.frameworks.deepspeed.parameters import MARKS, has_hidden_master, placement, shape_of, splits

__all__ = [
    "MARKS",
    "aliases",
    "entries",
    "has_hidden_master",
    "is_engine",
    "needs_engine",
    "placement",
    "shape_of",
    "splits",
]
