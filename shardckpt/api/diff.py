"""diff: which tensors and values differ between two checkpoints, and by how much."""

from shardckpt.api.session import current_session
from shardckpt.loading.differences import Difference, differences
from shardckpt.loading.selection import whole_tree
from shardckpt.run.listing import Run, one_checkpoint
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, locate
from shardckpt.stream.workers import ProgressCallback


def diff(a: PathLike, b: PathLike, *, progress: ProgressCallback | None = None) -> list[Difference]:
    """Compares two checkpoints, or the newest of two runs. How they are split over ranks does not matter."""
    workspace = current_session().workspace
    with explaining(f"compare {locate(a)} with {locate(b)}"):
        first, second = (whole_tree(one_checkpoint(Run(locate(side)), None).open(workspace)) for side in (a, b))
        return differences(first, second, workspace.slots, progress)
