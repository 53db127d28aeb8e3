"""diff: which tensors and values differ between two checkpoints, and by how much."""

from shardckpt.api.session import session_after_saves_to
from shardckpt.loading.differences import Difference, differences
from shardckpt.loading.selection import whole_tree
from shardckpt.run.folders import Committed
from shardckpt.run.listing import Run
from shardckpt.run.selectors import again_if_pruned, one_checkpoint
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, locate
from shardckpt.stream.workers import ProgressCallback


def diff(a: PathLike, b: PathLike, *, progress: ProgressCallback | None = None) -> list[Difference]:
    """Compares two checkpoints, or the newest of two runs. How they are split over ranks does not matter."""
    sides = locate(a), locate(b)
    workspace = session_after_saves_to(*sides).workspace

    def compare(picked: list[Committed]) -> list[Difference]:
        picked += [one_checkpoint(Run(side), None) for side in sides]
        first, second = (whole_tree(folder.open(workspace)) for folder in picked)
        return differences(first, second, workspace.slots, progress)

    with explaining(f"compare {sides[0]} with {sides[1]}"):
        return again_if_pruned(compare)
