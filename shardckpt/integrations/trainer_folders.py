"""The `checkpoint-N` folders of a Hugging Face Trainer: each is a run of one checkpoint, or the stock Trainer's."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

import shardckpt
from shardckpt.api.runs import delete_run
from shardckpt.run.retention import beyond_keep
from shardckpt.run.search import Search
from shardckpt.storage.explain import explaining

STATE_KEY = "trainer_state"
STATE_FILE = "trainer_state.json"
_NAME = re.compile(r"checkpoint-([0-9]+)")
_STOCK_OPTIMIZERS = ("optimizer.pt", "optimizer.bin", "optimizer_[0-9]*", "global_step*")
_STOCK_FILES = (
    *_STOCK_OPTIMIZERS,
    "model*.safetensors*",
    "pytorch_model*",
    "adapter_model.*",
    "scheduler.pt",
    "latest",
)


def by_step(output: Path) -> dict[int, Path]:
    """The checkpoint folders by their step, in ascending order."""
    matches = ((_NAME.fullmatch(folder.name), folder) for folder in output.glob("checkpoint-*/"))
    return dict(sorted((int(match[1]), folder) for match, folder in matches if match and folder.is_dir()))


def newest_in(folder: Path | str) -> shardckpt.Checkpoint | None:
    """Our checkpoint in the folder, or None where the stock Trainer wrote it."""
    with suppress(shardckpt.NotFoundError):
        return next(reversed(shardckpt.checkpoints(folder)), None)
    return None


def newest_intact(candidates: list[Path], needs_optimizer: bool) -> Path:
    def checked(folder: Path) -> Path:
        if problem := _problem(folder, needs_optimizer):
            raise shardckpt.DamagedError(problem)
        return folder

    folder = Search(candidates[::-1]).first_intact(checked)
    if checkpoint := newest_in(folder):
        write_state_file(folder, shardckpt.read(checkpoint.path, keys=[STATE_KEY])[STATE_KEY])
    return folder


def _problem(folder: Path, needs_optimizer: bool) -> str | None:
    if not folder.is_dir():
        raise shardckpt.NotFoundError(f"{folder} is not a folder. Check the path.")
    checkpoint = newest_in(folder)
    if checkpoint and checkpoint.status == "incomplete":
        return f"The save of {folder} never finished."
    if checkpoint is None:
        try:
            json.loads((folder / STATE_FILE).read_bytes())
        except (FileNotFoundError, ValueError):
            return f"The save of {folder} never finished: it has no whole {STATE_FILE}."
        if needs_optimizer and not any(any(folder.glob(pattern)) for pattern in _STOCK_OPTIMIZERS):
            return f"{folder} has no optimizer state. To go on without it, set save_only_model=True."
    try:
        findings = shardckpt.verify(checkpoint.path if checkpoint else folder).findings
    except (shardckpt.NotFoundError, shardckpt.UnsupportedError):
        if checkpoint:
            raise
        return None  # a layout that only the stock Trainer reads
    return findings[0].problem if findings else None


def write_state_file(folder: Path, text: str) -> None:
    """The Trainer and other tools read this copy. The one that counts is in the checkpoint."""
    file = folder / STATE_FILE
    with explaining(f"write {file}"):
        if not file.exists() or file.read_bytes() != text.encode():
            file.write_bytes(text.encode())


def remove_stock_files(folder: Path) -> None:
    """The stock Trainer would have written over them. Left here, they would pass for this step's weights."""
    with explaining(f"remove an earlier run's files from {folder}"):
        for path in [path for pattern in _STOCK_FILES for path in folder.glob(pattern)]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def rotate(output: Path, step: int, limit: int | None, best: str | None) -> None:
    """Like the stock rotation, but by step and not by mtime. Pinned and damaged runs neither count nor go."""
    if not limit or limit < 0:
        return
    protected = {f"checkpoint-{step}", Path(best or "").name}
    order, unfinished = {}, []
    for number, folder in by_step(output).items():
        checkpoint = newest_in(folder)
        if checkpoint and checkpoint.pins:
            continue
        if checkpoint.status == "committed" if checkpoint else (folder / STATE_FILE).exists():
            # Steps beyond this one are left from an earlier run, so they go first.
            order[folder] = (folder.name in protected, number <= step, number)
        elif number < step and checkpoint and checkpoint.status == "incomplete":
            unfinished.append(folder)
    surplus = beyond_keep(order, limit, order=order.__getitem__, is_spared=lambda folder: folder.name in protected)
    for folder in (*unfinished, *surplus):
        delete_run(folder)
        shutil.rmtree(folder, ignore_errors=True)
