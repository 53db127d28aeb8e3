"""What is in a run folder, and in what order."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

from shardckpt.errors import NotFoundError
from shardckpt.format import names
from shardckpt.run import claims, identity
from shardckpt.run.folders import Committed, Folder, StockCheck, is_checkpoint_folder
from shardckpt.run.scanning import Scanner
from shardckpt.storage.location import Location
from shardckpt.text import some_of

_FOREIGN = re.compile(
    r"latest|\.metadata|global_step\d+|checkpoint-\d+|pytorch_model.*\.bin|.*\.(pt|pth|ckpt|safetensors)"
)


class Run:
    """The folders of a run and of its fallback, or one checkpoint's folder alone.

    With `owner`, `location` is a fallback that is looked at without its run.
    """

    check_stock: StockCheck | None = None  # for the stock Trainer's checkpoints, which only its output folder has
    closely_checked: int | None = None  # how many of those that `keep` keeps have their sizes checked; None for all

    def __init__(
        self,
        location: Location,
        fallback: Location | None = None,
        scanner: Scanner | None = None,
        owner: identity.KnownRun | None = None,
    ) -> None:
        self.location, self._scanner = location, scanner or Scanner()
        try:
            listed = location.names()
        except NotADirectoryError:
            raise NotFoundError(
                f"{location} is not a folder. A run is a folder; `shardckpt convert FILE FOLDER` makes one from a file."
            ) from None
        self.notes = set(filter(names.is_run_note, listed))  # which name a run that has no checkpoint here yet
        self.names = listed - self.notes
        self.is_one_checkpoint = is_checkpoint_folder(location, self.names)
        self.foreign: list[Committed] = []  # other runs' checkpoints in a shared fallback
        if self.is_one_checkpoint:
            self._arrange([self._scanner.look(location)])
            return
        folders = self._folders_in(location, self.names)
        if owner:
            folders = self._only(owner.own_among(_committed(folders)), folders)
        elif fallback:
            spare = self._folders_in(fallback, fallback.names())
            folders += self._only(self._own_among(_committed(folders), _committed(spare)), spare)
        self._arrange(folders)

    def _folders_in(self, place: Location, listed: set[str]) -> list[Folder]:
        return self._scanner.folders_in(place, listed)

    def _own_among(self, at_home: list[Committed], spare: list[Committed]) -> list[Committed]:
        return identity.own_in_fallback(self.location, at_home, spare)

    def _only(self, own: list[Committed], folders: list[Folder]) -> list[Folder]:
        foreign = set(_committed(folders)).difference(own)
        self.foreign = [folder for folder in _committed(folders) if folder in foreign]
        return [folder for folder in folders if folder not in foreign]

    def _arrange(self, folders: list[Folder]) -> None:
        self.folders = folders
        committed = _committed(folders)
        self.committed = self._newest_first(committed)
        others = [] if len(committed) == len(folders) else [f for f in folders if not isinstance(f, Committed)]
        self.without_manifest = [folder for folder in others if folder.problem]
        self.unreadable = [folder for folder in others if folder.needs_upgrade]  # not even their sequence is known
        self.debris = [folder for folder in others if folder.is_debris]

    def _newest_first(self, committed: list[Committed]) -> list[Committed]:
        if self.location.is_spread:  # jobs on different machines have counted each for itself
            committed = sorted(committed, key=lambda folder: folder.summary.created or 0, reverse=True)
        return sorted(committed, key=attrgetter("sequence"), reverse=True)

    def look_afresh(self, folders: Iterable[Folder], closely: bool = False) -> bool:
        """Examines those that were only remembered. Returns whether there were any.

        `closely` includes the size of every file.
        """
        if now := self._scanner.look_afresh(folders, closely):
            self.replace(now)
        return bool(now)

    def replace(self, now: Mapping[Any, Folder]) -> None:
        self._arrange([now.get(folder, folder) for folder in self.folders])

    def leave_out(self, folders: Iterable[Folder]) -> None:
        if gone := set(folders):
            self._arrange([folder for folder in self.folders if folder not in gone])

    def delete(self, folder: Folder, quiet_limit: float) -> bool:
        return claims.delete(folder, quiet_limit)

    def note_spared(self, folder: Committed) -> None:
        """Its sequence already shows that it is older than the lower steps saved since."""

    @property
    def run_id(self) -> str | None:
        noted = min(self.notes).removeprefix(names.RUN_PREFIX) if self.notes else None
        return self.committed[0].summary.run if self.committed else noted

    @property
    def next_sequence(self) -> int:
        return self.committed[0].sequence + 1 if self.committed else 1

    @property
    def last_good(self) -> Committed | None:
        return next((f for f in self.committed if not (f.problem or f.parts.lacking or f.summary.nan)), None)

    def ambiguity(self) -> str | None:
        """Why there is no telling which checkpoint is the newest, if there is none."""
        return self.rivals(self.committed[0], self.committed) if self.committed else None

    def rivals(self, folder: Committed, among: list[Committed]) -> str | None:
        """Why `folder` cannot be called the newest of those that are left."""
        tied = [] if self.location.is_spread else [other for other in among if other.sequence == folder.sequence]
        return identity.mixture(among) or identity.tie(tied)

    def stand_ins(self, folder: Committed) -> list[Committed]:
        """Those to take where that one was asked for by name, and is damaged."""
        return []

    def not_found(self, step: int | None = None) -> NotFoundError:
        if step is not None and self.committed:
            steps = some_of(
                dict.fromkeys("one without a step" if each.step is None else each.step for each in self.committed)
            )
            return NotFoundError(f"{self.location} has no checkpoint of step {step}. It has {steps}.")
        if self.debris:
            return NotFoundError(f"{self.location} holds only a save that never finished, or is still running.")
        if not self.names:
            return NotFoundError(f"{self.location} is empty or does not exist. Check the path.")
        return NotFoundError(f"{self.location} is no shardckpt run. {self.other_checkpoints() or 'Check the path.'}")

    def other_checkpoints(self) -> str | None:
        """Advice where the folder holds checkpoints that are not this run's, which a resume must not pass over."""
        for name, entry in sorted(self.location.list().items())[:200]:
            if entry.is_folder and not names.parse_folder(name):
                with suppress(OSError):
                    inside = (self.location / name).names()
                    if is_checkpoint_folder(self.location / name, inside):
                        return (
                            f"It holds the renamed checkpoint {name}: pass that folder, or use another for a new run."
                        )
                    if name.endswith(".ckpt") and any(map(names.parse_folder, inside)):
                        return f"Its {name} is one: pass that, or use another folder for a new run."
        if foreign := sorted(filter(_FOREIGN.fullmatch, self.names)):
            return (
                f"It holds {some_of(foreign, 3)}: run `shardckpt convert` on that, or use another folder for a new run."
            )
        return None


def _committed(folders: list[Folder]) -> list[Committed]:
    return [folder for folder in folders if isinstance(folder, Committed)]
