"""read: the saved tree as plain values, with no live objects."""

from collections.abc import Iterable
from typing import Any

import torch

from shardckpt.api.session import current_session
from shardckpt.loading.choice import Choice
from shardckpt.loading.selection import Key, select, whole_tree
from shardckpt.loading.whole import Placing, materialize
from shardckpt.run.folders import Committed
from shardckpt.run.numbers import step_number
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, locate
from shardckpt.stream.workers import ProgressCallback, paused_collection


def read(
    dir: PathLike,
    *,
    step: int | None = None,
    keys: Iterable[Key] | None = None,
    rank: int | None = None,
    skip_damaged: bool = False,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int = "cpu",
    fallback: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> Any:
    """The newest intact checkpoint's tree, with whole tensors on `device`, and the floating ones as `dtype`.

    `keys` picks subtrees. A value that was saved per rank comes as {rank: value}, unless `rank` picks one.
    With `skip_damaged`, it reads the newest checkpoint even if that is damaged, and leaves out the lost tensors.
    """
    location, placing = locate(dir), Placing.checked(dtype, device)
    wanted = None if keys is None else [keys] if isinstance(keys, str) else list(keys)

    def read_one(folder: Committed) -> Any:
        checkpoint = folder.open(current_session().workspace)
        tree = select(whole_tree(checkpoint, rank, wanted, skip_damaged), wanted, folder.location)
        return materialize(checkpoint, tree, placing, skip_damaged, progress)

    with explaining(f"read {location}"), paused_collection():
        return Choice(location, locate(fallback) if fallback else None, step_number(step)).first_intact(read_one)
