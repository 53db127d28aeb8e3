"""Checks the foreign files behind a source's tensors against their checksums and sizes."""

from collections.abc import Sequence

from shardckpt.conversion.regions import check_all
from shardckpt.conversion.tensors import file_tensors
from shardckpt.format.values import Path, TensorLeaf
from shardckpt.stream.workers import ProgressCallback


def damage_in(
    tensors: Sequence[tuple[Path, TensorLeaf]], progress: ProgressCallback | None = None
) -> dict[str, list[Path]]:
    """Checks the parts of foreign files that these tensors come from. Returns each problem, with what it costs."""
    parts = [(path, part) for path, tensor in tensors for part in file_tensors(tensor)]
    check_all((part.region for _, part in parts), progress)
    damage: dict[str, dict[Path, None]] = {}
    for path, part in parts:
        if part.region.problem and part.end > (part.region.usable or 0):
            damage.setdefault(part.region.problem, {})[path] = None
    return {problem: list(paths) for problem, paths in damage.items()}
