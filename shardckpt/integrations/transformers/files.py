"""The small files of a Trainer's `checkpoint-N`, which lie beside our checkpoint."""

import filecmp
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from shardckpt.conversion.readers.single_file import read_file
from shardckpt.conversion.regions import Region
from shardckpt.errors import ShardckptError
from shardckpt.format import names
from shardckpt.format.trees import tensors_in
from shardckpt.run import beside
from shardckpt.run.claims import Claim
from shardckpt.run.folders import examine
from shardckpt.run.listing import Run
from shardckpt.run.owners import QUIET_SECONDS
from shardckpt.run.scanning import Scanner
from shardckpt.run.trainer.stock import (
    EXPORTED,
    OUTLIVED,
    STAGING,
    STATE_FILE,
    is_note,
    is_tensor_file,
    remove_tree,
    tensor_files,
)
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, locate

STOCK_OPTIMIZERS = ("optimizer.pt", "optimizer.bin", "optimizer_[0-9]*", "global_step*")
_STOCK_WEIGHTS = ("model*.safetensors*", "pytorch_model*", "adapter_model.*")
_STOCK_STATE = (
    "*/adapter_model.*",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*.pth",
    "latest",
    EXPORTED,
    names.DAMAGED,
    f"{OUTLIVED}checkpoint-*",
)


def is_ours(folder: str | Path) -> bool:
    return not all(each.is_debris for each in Run(locate(folder), scanner=Scanner(closely=False)).folders)


def matching(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def own_weight_files(folder: str | Path) -> list[Location]:
    """Those in a `checkpoint-N` of ours that a subclass has written."""
    root = locate(folder)
    committed = Run(root, scanner=Scanner(closely=False)).committed
    exported = {root / name for each in committed for name in beside.export_of(each)}
    return [file for file, _ in tensor_files(root, root.list()) if file not in exported]


def write_small_files(folder: Path, write: Callable[[Path], None]) -> None:
    """Each appears whole, and none unless `write` gets to its end."""
    for left_over in matching(folder, f"{STAGING}*"):
        shutil.rmtree(left_over, ignore_errors=True)
    staging = folder / f"{STAGING}-{os.urandom(4).hex()}"  # not every mount lets the last one go
    staging.mkdir(parents=True)
    try:
        write(staging)
        for file in [path for path in staging.rglob("*") if path.is_file() and not _is_dummy(path)]:
            place = folder / file.relative_to(staging)
            place.parent.mkdir(parents=True, exist_ok=True)
            locate(file).sync()
            _move(file, place)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _move(file: Path, place: Path) -> None:
    try:
        os.replace(file, place)
    except OSError:  # a mount without rename
        if not (place.is_file() and filecmp.cmp(file, place, shallow=False)):
            shutil.copyfile(file, place)


def _is_dummy(file: Path) -> bool:
    """Whether a subclass has written it from a model that has only placeholders on this rank."""
    if not is_tensor_file(file.name):
        return False
    try:
        tree = read_file(Region.whole(locate(file))).tree
    except ShardckptError:  # as for a safetensors file without tensors
        return any(map(file.match, _STOCK_WEIGHTS))
    return tree == {} or any(tensor.shape == (0,) for _, tensor in tensors_in(tree))


def copy_missing(source: Path, destination: Path) -> None:
    """A checkpoint in the fallback gets the small files that were written where the Trainer expected it."""
    if source == destination or not source.is_dir():
        return

    def unwanted(folder: str, listed: list[str]) -> list[str]:
        there = destination / Path(folder).relative_to(source)
        return [name for name in listed if names.parse_folder(name) or is_note(name) or (there / name).is_file()]

    with explaining(f"copy the small files of {source} to {destination}"):
        shutil.copytree(source, destination, ignore=unwanted, dirs_exist_ok=True)


def write_state_file(folder: Path, text: str) -> None:
    """The Trainer and other tools read this copy. The one that counts is in the checkpoint."""
    file = folder / STATE_FILE
    with explaining(f"write {file}"):
        if not file.exists() or file.read_bytes() != text.encode():
            file.write_bytes(text.encode())
            locate(file).sync()


class StockFiles:
    """What the stock Trainer left in a folder whose step is saved again. It would pass for the new checkpoint's."""

    def __init__(self, folder: Path) -> None:
        found = matching(folder, *STOCK_OPTIMIZERS, *_STOCK_WEIGHTS, *_STOCK_STATE)
        self._folder, self._changed_at = locate(folder), {path: _last_change(path) for path in found}

    def __bool__(self) -> bool:
        return bool(self._changed_at)

    def remove(self) -> None:
        """All that a subclass has not written anew, unless it is pinned by now."""
        if not self._changed_at:
            return
        with explaining(f"remove the stock files of {self._folder}"), Claim(self._folder) as claim:
            now = claim.take_over(examine(self._folder), QUIET_SECONDS)
            if now is None or now.pins:
                return
            for path, changed_at in self._changed_at.items():
                if not path.exists() or _last_change(path) != changed_at:
                    continue
                if path.is_dir():
                    remove_tree(locate(path))
                else:
                    path.unlink()


def _last_change(path: Path) -> int:
    return max(each.lstat().st_mtime_ns for each in (path, *(path.rglob("*") if path.is_dir() else ())))
