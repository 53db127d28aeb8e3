"""The folders that one save may write to or link from."""

from dataclasses import dataclass

from shardckpt.errors import UsageError
from shardckpt.format import names
from shardckpt.ranks.messages import Message
from shardckpt.run.folders import path_below
from shardckpt.run.trainer.output import OutputDir
from shardckpt.storage.location import Location


class FolderRef(Message):
    """A folder in terms that hold on every rank, whose mount points may differ."""

    place: int  # the run's folder, its fallback, or reuse_from
    name: str  # empty for that place itself


@dataclass(frozen=True)
class Places:
    """Folders that all ranks share. A transaction finds every folder through these methods."""

    dir: Location
    fallback: Location | None = None
    reuse_from: Location | None = None
    output: OutputDir | None = None  # where `dir` and `fallback` are a Trainer's output folders

    def __post_init__(self) -> None:
        if self.fallback == self.dir:
            raise UsageError(f"fallback must be another folder than {self.dir}.")

    @property
    def runs(self) -> tuple[Location, ...]:
        """Those that may get the checkpoint."""
        return (self.dir,) if self.fallback is None else (self.dir, self.fallback)

    @property
    def _numbered(self) -> tuple[Location | None, ...]:
        return self.dir, self.fallback, self.reuse_from

    def home_in(self, place: Location, step: int | None) -> Location:
        """Where the new checkpoint's folder is made."""
        return place / names.trainer_folder(step) if self.output else place

    def reference_to(self, folder: Location) -> FolderRef:
        place = next(above for above in (folder.parent, folder, folder.parent.parent) if above in self._numbered)
        return FolderRef(self._numbered.index(place), path_below(place, folder))

    def knows(self, reference: FolderRef) -> bool:
        """False where only the first rank was given that place."""
        return self._numbered[reference.place] is not None

    def located(self, reference: FolderRef) -> Location:
        place = self._numbered[reference.place]
        if place is None:
            raise UsageError("The first rank has a fallback=, and this one has none. Pass it on every rank.")
        return place / reference.name if reference.name else place
