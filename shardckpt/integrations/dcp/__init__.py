"""shardckpt as the storage of torch.distributed.checkpoint (DCP)."""

from shardckpt.integrations.dcp.reader import Reader
from shardckpt.integrations.dcp.writer import Writer

__all__ = ["Reader", "Writer"]
