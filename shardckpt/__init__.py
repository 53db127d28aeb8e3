"""Fast, verified, reshardable checkpoints for PyTorch."""

import atexit as _atexit
import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from shardckpt.errors import (
    DamagedError,
    MismatchError,
    NoSpaceError,
    NotFoundError,
    Preempted,
    RankError,
    ShardckptError,
    StorageError,
    UnsupportedError,
    UsageError,
)

if _TYPE_CHECKING:
    from shardckpt.api.checkpointer.checkpointer import Checkpointer
    from shardckpt.api.evaluating import add_metrics, follow
    from shardckpt.api.load import load, resume
    from shardckpt.api.preemption import Preemption
    from shardckpt.api.read import read
    from shardckpt.api.runs import checkpoints, pin, unpin
    from shardckpt.api.save import save, save_async
    from shardckpt.api.session import release_buffers, wait
    from shardckpt.conversion.average import average
    from shardckpt.conversion.convert import convert
    from shardckpt.conversion.copy import copy
    from shardckpt.conversion.destination import ConvertResult
    from shardckpt.conversion.diff import diff
    from shardckpt.conversion.differences import Difference
    from shardckpt.conversion.prune import prune
    from shardckpt.conversion.verify import verify
    from shardckpt.data.loader import DataLoader
    from shardckpt.loading.loader import LoadResult
    from shardckpt.run.folders import Checkpoint
    from shardckpt.run.verify import Finding, VerifyResult
    from shardckpt.saving.commit.transaction import SaveResult
    from shardckpt.state.tensors.marks import per_rank, sharded
    from shardckpt.state.values.leaves import ForeignObject
    from shardckpt.storage.node_local import NodeLocal

# Imported on first use, so that the commands which need no torch start without it.
_NAMES_BY_MODULE = {
    "conversion.copy": ("copy",),
    "api.checkpointer.checkpointer": ("Checkpointer",),
    "api.evaluating": ("add_metrics", "follow"),
    "api.load": ("load", "resume"),
    "api.preemption": ("Preemption",),
    "api.read": ("read",),
    "api.runs": ("checkpoints", "pin", "unpin"),
    "conversion.prune": ("prune",),
    "api.save": ("save", "save_async"),
    "api.session": ("release_buffers", "wait"),
    "conversion.average": ("average",),
    "conversion.convert": ("convert",),
    "conversion.destination": ("ConvertResult",),
    "conversion.diff": ("diff",),
    "conversion.verify": ("verify",),
    "data.loader": ("DataLoader",),
    "conversion.differences": ("Difference",),
    "loading.loader": ("LoadResult",),
    "run.folders": ("Checkpoint",),
    "run.verify": ("Finding", "VerifyResult"),
    "saving.commit.transaction": ("SaveResult",),
    "state.values.leaves": ("ForeignObject",),
    "storage.node_local": ("NodeLocal",),
    "state.tensors.marks": ("per_rank", "sharded"),
}

__all__ = [
    "Checkpoint",
    "Checkpointer",
    "ConvertResult",
    "DamagedError",
    "DataLoader",
    "Difference",
    "Finding",
    "ForeignObject",
    "LoadResult",
    "MismatchError",
    "NoSpaceError",
    "NodeLocal",
    "NotFoundError",
    "Preempted",
    "Preemption",
    "RankError",
    "SaveResult",
    "ShardckptError",
    "StorageError",
    "UnsupportedError",
    "UsageError",
    "VerifyResult",
    "add_metrics",
    "average",
    "checkpoints",
    "convert",
    "copy",
    "diff",
    "follow",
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


@_atexit.register  # now, so that it runs after the program's own handlers, which may yet save, or look at a failure
def _at_exit() -> None:
    if session := _sys.modules.get(f"{__name__}.api.session"):
        session.fail_if_a_save_has()


if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = value = getattr(_import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
