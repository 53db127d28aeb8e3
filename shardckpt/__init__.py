"""Fast, verified, reshardable checkpoints for PyTorch."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from shardckpt.errors import (
    DamagedError,
    MismatchError,
    NoSpaceError,
    NotFoundError,
    RankError,
    ShardckptError,
    StorageError,
    UnsupportedError,
    UsageError,
)

if _TYPE_CHECKING:
    from shardckpt.api.background import release_buffers, wait
    from shardckpt.api.copy import copy
    from shardckpt.api.diff import Difference, diff
    from shardckpt.api.load import LoadResult, load, resume
    from shardckpt.api.preemption import Preemption
    from shardckpt.api.read import read
    from shardckpt.api.retention import pin, prune, unpin
    from shardckpt.api.run import Checkpoint, checkpoints
    from shardckpt.api.save import save, save_async
    from shardckpt.api.transaction import SaveResult
    from shardckpt.api.verify import Finding, VerifyResult
    from shardckpt.conversion.convert import ConvertResult, convert
    from shardckpt.conversion.verify import verify
    from shardckpt.state.leaves import ForeignObject
    from shardckpt.state.placement import per_rank, sharded

# Imported on first use, so that the commands which need no torch start without it.
_HOMES = {
    "api.background": ("release_buffers", "wait"),
    "api.copy": ("copy",),
    "api.diff": ("Difference", "diff"),
    "api.load": ("LoadResult", "load", "resume"),
    "api.preemption": ("Preemption",),
    "api.read": ("read",),
    "api.retention": ("pin", "prune", "unpin"),
    "api.run": ("Checkpoint", "checkpoints"),
    "api.save": ("save", "save_async"),
    "api.transaction": ("SaveResult",),
    "api.verify": ("Finding", "VerifyResult"),
    "conversion.convert": ("ConvertResult", "convert"),
    "conversion.verify": ("verify",),
    "state.leaves": ("ForeignObject",),
    "state.placement": ("per_rank", "sharded"),
}

__all__ = [
    "Checkpoint",
    "ConvertResult",
    "DamagedError",
    "Difference",
    "Finding",
    "ForeignObject",
    "LoadResult",
    "MismatchError",
    "NoSpaceError",
    "NotFoundError",
    "Preemption",
    "RankError",
    "SaveResult",
    "ShardckptError",
    "StorageError",
    "UnsupportedError",
    "UsageError",
    "VerifyResult",
    "checkpoints",
    "convert",
    "copy",
    "diff",
    "load",
    "per_rank",
    "pin",
    "prune",
    "read",
    "release_buffers",
    "resume",
    "save",
    "save_async",
    "sharded",
    "unpin",
    "verify",
    "wait",
]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = value = getattr(_import_module(f"{__name__}.{home}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
