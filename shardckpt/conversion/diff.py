"""diff: which tensors and values differ between two checkpoints, and by how much."""

from collections.abc import Iterable

from shardckpt.api.session import session_after_saves_to
from shardckpt.arguments import checking
from shardckpt.checkpoint.selection import Key, Keys, keys_from, no_such_keys, pick
from shardckpt.conversion.differences import Difference, differences
from shardckpt.conversion.readers.arrays import arrays_as_tensors
from shardckpt.conversion.readers.detect import open_intact
from shardckpt.conversion.source import WantedCopies
from shardckpt.format.copies import MARKED, VALUES, WEIGHTS
from shardckpt.format.values import Tree
from shardckpt.host import machine
from shardckpt.host.interpreter import unhindered
from shardckpt.host.workers import ProgressCallback
from shardckpt.run.folders import Committed
from shardckpt.run.selectors import Selector, again_if_pruned, selector
from shardckpt.shards.reading.reader import FEWEST_UNCACHED_THREADS
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, StorageOptions, locate


@checking
def diff(
    a: PathLike,
    b: PathLike,
    *,
    step: Selector | tuple[Selector, Selector] = None,
    only: Iterable[Key] | None = None,
    progress: ProgressCallback | None = None,
    storage_options: StorageOptions = None,
) -> list[Difference]:
    """Compares whatever convert reads. How they are split over ranks does not matter.

    `step` chooses among a run's checkpoints: one selector for both sides, or a pair. `only` picks subtrees.
    """
    sides, keys = (locate(a), locate(b)), keys_from(only)
    steps = list(map(selector, step if isinstance(step, tuple | list) else (step, step)))
    workspace = session_after_saves_to(*sides).workspace
    is_distant = any(side.is_remote for side in sides)
    threads = FEWEST_UNCACHED_THREADS if is_distant else min(machine.threads(), machine.cores())
    copies = WantedCopies(side_by_side=(WEIGHTS, VALUES, MARKED))  # so that none of them goes unseen

    def compare(picked: list[Committed]) -> list[Difference]:
        sources = (open_intact(side, picked, copies, each) for side, each in zip(sides, steps, strict=True))
        first, second = (arrays_as_tensors(source.tree) for source in sources)
        if keys is not None:
            first, second = _only(keys, first, second, f"Each of {sides[0]} and {sides[1]}")
        return differences(first, second, workspace.slots, threads, progress)

    with explaining(f"compare {sides[0]} with {sides[1]}"), unhindered():
        return again_if_pruned(compare)


def _only(keys: Keys, first: Tree, second: Tree, both: str) -> tuple[Tree, Tree]:
    """A key that only one side has is a difference, and one that neither has is a mistake."""
    (of_first, not_in_first), (of_second, not_in_second) = pick(first, keys), pick(second, keys)
    if unused := not_in_first & not_in_second:
        raise no_such_keys(unused, first, both)
    return of_first, of_second
