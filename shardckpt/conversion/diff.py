"""diff: which tensors and values differ between two checkpoints, and by how much."""

from shardckpt.api.session import session_after_saves_to
from shardckpt.arguments import checking
from shardckpt.conversion.differences import Difference, differences
from shardckpt.conversion.readers.arrays import arrays_as_tensors
from shardckpt.conversion.readers.detect import open_intact
from shardckpt.conversion.source import WantedCopies
from shardckpt.format.copies import MARKED, VALUES, WEIGHTS
from shardckpt.host.workers import ProgressCallback
from shardckpt.run.folders import Committed
from shardckpt.run.selectors import again_if_pruned
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, StorageOptions, locate


@checking
def diff(
    a: PathLike, b: PathLike, *, progress: ProgressCallback | None = None, storage_options: StorageOptions = None
) -> list[Difference]:
    """Compares whatever convert reads; of a run, the newest. How they are split over ranks does not matter."""
    sides = locate(a), locate(b)
    workspace = session_after_saves_to(*sides).workspace

    copies = WantedCopies(side_by_side=(WEIGHTS, VALUES, MARKED))  # so that none of them goes unseen

    def compare(picked: list[Committed]) -> list[Difference]:
        first, second = (arrays_as_tensors(open_intact(side, picked, copies).tree) for side in sides)
        return differences(first, second, workspace.slots, progress)

    with explaining(f"compare {sides[0]} with {sides[1]}"):
        return again_if_pruned(compare)
