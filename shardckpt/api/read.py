"""read: the saved tree as plain values, with no live objects."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from shardckpt.api.session import current_session, session_after_saves_to
from shardckpt.arguments import checking
from shardckpt.checkpoint.selection import Key, Keys, is_wanted, keys_from, refuse_withheld, select, whole_tree
from shardckpt.checkpoint.view import Reader, View
from shardckpt.format.copies import MARKED, VALUES
from shardckpt.host.interpreter import unhindered
from shardckpt.host.workers import ProgressCallback
from shardckpt.loading.choice import Choice
from shardckpt.loading.match.reviving import Reviver
from shardckpt.loading.whole import Placing, materialize
from shardckpt.run.folders import Committed
from shardckpt.run.selectors import selector
from shardckpt.state.quantized import tensors_that_keep_their_dtype
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, StorageOptions, locate
from shardckpt.text import log


@checking
def read(
    dir: PathLike,
    *,
    step: int | str | None = None,
    keys: Iterable[Key] | None = None,
    rank: int | None = None,
    skip_damaged: bool = False,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int = "cpu",
    fallback: PathLike | None = None,
    progress: ProgressCallback | None = None,
    storage_options: StorageOptions = None,
) -> Any:
    """The newest intact checkpoint's tree, with whole tensors on `device`, and the floating ones as `dtype`.

    `keys` picks subtrees. A value that was saved per rank comes as {rank: value}, unless `rank` picks one.
    Weights that differ between ranks which are no replicas need `rank`.
    With `skip_damaged`, it reads the newest checkpoint even if that is damaged, and leaves out the lost tensors.
    """
    placing, reviver = Placing.checked(dtype, device), Reviver(current_session().frameworks)
    tree = read_tree(dir, reviver, placing, step, keys_from(keys), rank, skip_damaged, fallback, progress)
    reviver.warn_of_inert_objects()
    return tree


def read_tree(
    dir: PathLike,
    reviver: Reviver,
    placing: Placing,
    step: int | str | None = None,
    keys: Keys | None = None,
    rank: int | None = None,
    skip_damaged: bool = False,
    fallback: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> Any:
    """`read`, where `reviver` says what becomes of objects."""
    location = locate(dir)
    spare = locate(fallback) if fallback else None
    session = session_after_saves_to(location, spare)

    def read_one(folder: Committed) -> Any:
        view = View(folder.open(session.workspace), Reader(chosen=rank), skip_damaged, partial(is_wanted, keys))
        tree = whole_tree(view, (VALUES, MARKED), keys)
        refuse_withheld(view, tree, keys)
        kept = tensors_that_keep_their_dtype(tree) if placing.dtype else ()
        tree = select(tree, keys, folder.location)
        tree = materialize(view.checkpoint, tree, placing._replace(kept=kept), skip_damaged, progress, reviver)
        for remark in (*view.remarks, *choice.remarks_on(folder)):
            log.warning("%s", remark)
        return tree

    with explaining(f"read {location}"), unhindered():
        choice = Choice(location, spare, selector(step))
        return choice.first_intact(read_one)
