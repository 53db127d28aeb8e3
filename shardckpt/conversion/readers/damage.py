"""Checks the foreign files behind a source's tensors against their checksums and sizes."""

from collections.abc import Sequence

from safetensors import SafetensorError, safe_open

from shardckpt.conversion.readers.safetensors import is_safetensors
from shardckpt.conversion.regions import check_all
from shardckpt.conversion.tensors import file_tensors
from shardckpt.format.values import Path, TensorLeaf
from shardckpt.host.workers import ProgressCallback
from shardckpt.text import printable


def has_checksums(tensors: Sequence[tuple[Path, TensorLeaf]]) -> bool:
    regions = [part.region for _, tensor in tensors for part in file_tensors(tensor)]
    return all(region.crc is not None or region.problem or not region.length for region in regions)


def refusals_of_safetensors(tensors: Sequence[tuple[Path, TensorLeaf]]) -> list[str]:
    """Why the library does not open the safetensors files that these tensors are in. It takes only local ones."""
    refusals = []
    for file in dict.fromkeys(part.region.file for _, tensor in tensors for part in file_tensors(tensor)):
        if not file.is_remote and not file.name.endswith(".distcp") and is_safetensors(file.read(9)):
            try:
                with safe_open(file.path, "numpy"):
                    pass
            except SafetensorError as error:
                refusals.append(f"safetensors does not open {file}: {printable(str(error))}.")
    return refusals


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
