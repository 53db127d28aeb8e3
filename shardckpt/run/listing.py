"""What is in a run folder, and which checkpoint is the newest."""

import re
from collections import Counter
from contextlib import suppress

from shardckpt.errors import DamagedError, NotFoundError, UsageError
from shardckpt.format import names
from shardckpt.run.folders import Committed, Folder, examine, is_checkpoint_folder
from shardckpt.storage.location import Location
from shardckpt.text import some_of

_FOREIGN = re.compile(
    r"latest|\.metadata|global_step\d+|checkpoint-\d+|pytorch_model.*\.bin|.*\.(pt|pth|ckpt|safetensors)"
)


class Run:
    """The folders of a run and of its fallback, or one checkpoint's folder alone."""

    def __init__(self, location: Location, fallback: Location | None = None) -> None:
        self.location = location
        try:
            self.entries = location.list()
        except NotADirectoryError:
            raise NotFoundError(
                f"{location} is not a folder. A run is a folder; `shardckpt convert FILE FOLDER` makes one from a file."
            ) from None
        self.is_one_checkpoint = is_checkpoint_folder(location, self.entries)
        if self.is_one_checkpoint:
            self.folders = [examine(location)]
        else:
            places = {location: self.entries} | ({fallback: fallback.list()} if fallback else {})
            self.folders = [
                examine(place / name)
                for place, entries in places.items()
                for name in sorted(entries)
                if entries[name].is_folder and names.parse_folder(name)
            ]
        committed = [folder for folder in self.folders if isinstance(folder, Committed)]
        self.committed = sorted(committed, key=lambda folder: -folder.manifest.sequence)  # newest first
        self.without_manifest = [f for f in self.folders if f.problem and not isinstance(f, Committed)]
        self.debris = [folder for folder in self.folders if folder.is_debris]

    @property
    def next_sequence(self) -> int:
        return self.committed[0].manifest.sequence + 1 if self.committed else 1

    @property
    def last_good(self) -> Committed | None:
        return next((folder for folder in self.committed if not folder.problem), None)

    def ambiguity(self) -> str | None:
        """Why the checkpoints have no single order, if they have none."""
        if reason := _mixed(self.committed):
            return reason
        counts = Counter(folder.manifest.sequence for folder in _distinct(self.committed))
        return _tied([folder for folder in self.committed if counts[folder.manifest.sequence] > 1])

    def rivals(self, folder: Committed, step: int | None) -> str | None:
        """Why `folder` cannot be called the newest of those that are left."""
        among = [other for other in self.committed if step is None or other.step == step]
        return _mixed(among) or _tied([other for other in among if other.manifest.sequence == folder.manifest.sequence])

    def not_found(self, step: int | None = None) -> NotFoundError:
        if step is not None and self.committed:
            steps = some_of(dict.fromkeys(folder.step for folder in self.committed))
            return NotFoundError(f"{self.location} has no checkpoint of step {step}. It has {steps}.")
        if self.debris:
            return NotFoundError(f"{self.location} holds only a save that never finished, or is still running.")
        if not self.entries:
            return NotFoundError(f"{self.location} is empty or does not exist. Check the path.")
        return NotFoundError(f"{self.location} is no shardckpt run. {self.other_checkpoints() or 'Check the path.'}")

    def other_checkpoints(self) -> str | None:
        """Advice where the folder holds checkpoints that are not this run's, which a resume must not pass over."""
        for name, entry in sorted(self.entries.items())[:200]:
            if entry.is_folder and not names.parse_folder(name):
                with suppress(OSError):
                    inside = (self.location / name).list()
                    if is_checkpoint_folder(self.location / name, inside):
                        return (
                            f"It holds the renamed checkpoint {name}: pass that folder, or use another for a new run."
                        )
        if foreign := sorted(filter(_FOREIGN.fullmatch, self.entries)):
            return (
                f"It holds {some_of(foreign, 3)}: run `shardckpt convert` on that, or use another folder for a new run."
            )
        return None


def _distinct(folders: list[Committed]) -> list[Committed]:
    return list({folder.manifest_bytes: folder for folder in folders}.values())


def _mixed(folders: list[Committed]) -> str | None:
    by_run = {folder.manifest.run: folder.location.name for folder in folders}
    return f"it mixes checkpoints of different runs ({some_of(by_run.values())})" if len(by_run) > 1 else None


def _tied(folders: list[Committed]) -> str | None:
    tied = [folder.location.name for folder in _distinct(folders)]
    return f"{some_of(tied)} were committed side by side, probably by two jobs" if len(tied) > 1 else None


def one_checkpoint(run: Run, step: int | None) -> Committed:
    """The newest committed checkpoint, or the newest of a step. It never falls back."""
    found = next((folder for folder in run.committed if step is None or folder.step == step), None)
    for broken in run.without_manifest:
        if (
            found is None
            and step in (None, broken.step)
            or (found and step == broken.step and _is_later(broken, found))
        ):
            raise DamagedError(f"{broken.problem} Restore it from a backup, or use another checkpoint.")
    if found is None:
        raise run.not_found(step)
    if reason := run.rivals(found, step):
        raise undecided(run, reason)
    return found


def _is_later(a: Folder, b: Folder) -> bool:
    first, second = (names.parse_folder(folder.location.name) for folder in (a, b))
    return bool(first and second and first.repeat > second.repeat)


def undecided(run: Run, reason: str) -> UsageError:
    return UsageError(
        f"Cannot tell the newest checkpoint in {run.location}: {reason}. Pass one checkpoint's own folder."
    )
