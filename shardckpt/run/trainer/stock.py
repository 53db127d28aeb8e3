"""The stock Trainer's checkpoints, as far as the names of their files tell."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice, takewhile
from typing import Any, NoReturn

from shardckpt.errors import UnsupportedError
from shardckpt.format import limits, names
from shardckpt.format.manifest import Metrics, Summary
from shardckpt.run import claims
from shardckpt.run.folders import Checkpoint, Committed, Folder, examine, noted_damage
from shardckpt.run.scanning import RESCANS
from shardckpt.storage.interface import Entry
from shardckpt.storage.location import Location

STATE_KEY = "trainer_state"  # where our checkpoint has the text of that file
STATE_FILE = "trainer_state.json"
ARGUMENTS_FILE = "training_args.bin"
EXPORTED = "exported"  # an empty file: the weights here are our export, and no checkpoint by themselves
UNFINISHED = "unfinished"  # a note: a save has not yet committed in the `checkpoint-N` it made, or a deletion has begun
STAGING = ".small-files"  # how the name of the folder begins in which they are first written
EXPORT_STAGING = ".shardckpt-"  # likewise for any export
OUTLIVED = "outlived-"  # a note, with a checkpoint's name: it is an earlier job's, and kept only for its high step
_MODEL_FILE = re.compile(r"(model|pytorch_model|adapter_model).*\.(safetensors|bin)")
_TENSOR_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|distcp)")
_SMALL_TENSOR_FILE = re.compile(rf"{ARGUMENTS_FILE}|rng_state.*")


class Stock(Committed):
    """It has a place in the order of an output folder, and is pruned like the others. Only `convert` reads it."""

    def __init__(self, location: Location, entries: dict[str, Entry], size: int) -> None:
        Folder.__init__(self, location, entries, noted_damage(location, entries))
        self.step = names.parse_trainer_folder(location.name)
        self.sequence = 0  # until the output folder numbers it
        self.may_change_soon = bool(self.problem)
        state = entries[STATE_FILE]
        identity = f"{location.path} {state.size} {state.modified}".encode(errors="replace")
        self.summary = Summary(identity, "", 0, self.step, None, state.modified, size=size)
        del self.metrics

    @cached_property
    def metrics(self) -> Metrics:  # type: ignore[override]
        """Read only where they are wanted, since that file grows with every log line."""
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            size = min(self.entries[STATE_FILE].size, limits.METADATA_STORED_BYTES)
            return evaluation_at(self.step, json.loads((self.location / STATE_FILE).read(size))["log_history"])
        return {}

    def manifest_bytes(self) -> NoReturn:
        raise UnsupportedError(
            f"{self.location} was written by the stock Trainer. Run `shardckpt convert` on it, or choose another step."
        )

    def files(self) -> dict[str, int]:
        return {self.location.path: self.summary.size}

    def afresh(self) -> Folder:
        return examine_stock(self.location)

    def describe(self) -> Checkpoint:
        return replace(super().describe(), status="damaged" if self.problem else "stock")


def evaluation_at(step: int | None, log_history: Sequence[Mapping[Any, Any]]) -> Metrics:
    """What an evaluation at this step, the last, has logged, so that commands can choose by it."""
    now = takewhile(lambda entry: entry.get("step") == step, reversed(log_history))
    found = {name: value for entry in now for name, value in entry.items() if str(name).startswith("eval_")}
    usable = (
        (name, value)
        for name, value in found.items()
        if type(value) in (int, float) and name.isprintable() and len(name) <= limits.METRIC_NAME_CHARACTERS
    )
    return dict(islice(usable, limits.METRICS))


def examine_stock(location: Location) -> Folder:
    """A `checkpoint-N` without our checkpoints. Damage counts once two looks agree: one may fall into a deletion."""
    folder = _look(location)
    for _ in range(RESCANS):
        if not folder.problem:
            break
        before, folder = folder, _look(location)
        if folder.entries.keys() == before.entries.keys():
            break
    return folder


def _look(location: Location) -> Folder:
    """The Trainer writes its state last, so that shows a finished save."""
    entries = location.list()
    sizes = [entry.size for _, entry in tensor_files(location, entries)]
    if not entries and location.is_link and not location.stat():
        return examine(location)
    is_only_an_export = EXPORTED in entries and "scheduler.pt" not in entries
    if sizes and not is_only_an_export and _has_whole_state(location, entries):
        return Stock(location, entries, sum(sizes))
    if not entries or (UNFINISHED in entries and not any(map(names.is_pin, entries))):
        folder = Folder(location, {})
    elif is_only_an_export:
        folder = Folder(location, entries, f"{location} has lost its checkpoint, and has only the exported weights.")
    elif sizes:
        folder = Folder(location, entries, f"{location} has no whole {STATE_FILE}, so its save never finished.")
    else:
        folder = Folder(location, entries, f"{location} holds no weights.")
    folder.step = names.parse_trainer_folder(location.name)
    return folder


def is_note(name: str) -> bool:
    return name == UNFINISHED or name.startswith((OUTLIVED, STAGING, EXPORT_STAGING)) or names.is_ours(name)


def is_tensor_file(name: str) -> bool:
    return bool(_TENSOR_FILE.fullmatch(name)) and not _SMALL_TENSOR_FILE.fullmatch(name)


def holds_a_model(listed: Iterable[str]) -> bool:
    """As an output folder does after the Trainer's `save_model`."""
    return any(map(_MODEL_FILE.fullmatch, listed))


def tensor_files(folder: Location, entries: dict[str, Entry], depth: int = 2) -> Iterator[tuple[Location, Entry]]:
    """The files that may hold weights or optimizer state, but for those of our checkpoints."""
    for name, entry in entries.items():
        if not entry.is_folder and is_tensor_file(name):
            yield folder / name, entry
        elif entry.is_folder and depth and not (names.parse_folder(name) or is_note(name)):
            yield from tensor_files(folder / name, (folder / name).list(), depth - 1)


def _has_whole_state(location: Location, entries: dict[str, Entry]) -> bool:
    """Judged by its end, since it grows with every log line and each save looks at each folder."""
    state = entries.get(STATE_FILE)
    if state is None or state.is_folder:
        return False
    try:
        return (location / STATE_FILE).read(16, max(0, state.size - 16)).rstrip().endswith(b"}")
    except FileNotFoundError:
        return False


def remove_tree(location: Location) -> None:
    """The note goes last, so that what a kill or a power cut leaves is known for debris."""
    claims.remove_tree(location, last=UNFINISHED)
