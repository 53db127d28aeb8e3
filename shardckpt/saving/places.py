"""The folders that one save may write to or link from."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import cycle

from shardckpt.errors import UsageError
from shardckpt.format import names
from shardckpt.host.workspace import Workspace
from shardckpt.ranks.messages import Message
from shardckpt.ranks.team import Team
from shardckpt.run.claims import Claim
from shardckpt.run.folders import path_below
from shardckpt.run.space import Need, Room
from shardckpt.run.trainer.output import OutputDir
from shardckpt.shards.writing.writer import ShardStore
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

    def need(self, place: Location, by_rank: Sequence[Sequence[int]]) -> Need:
        """From what each rank has to store on each of its machines. One size stands for all of them."""
        need: Need = Counter()
        for rank, sizes in enumerate(by_rank):
            for machine, size in zip(self.machines_for(place, rank), cycle(sizes)):
                need[machine] += size
        return need

    # The rest is where a run on the machines' own disks differs.

    def joined(self, team: Team, workspace: Workspace) -> AbstractContextManager[None]:
        """All ranks are inside it for as long as they use the folders."""
        return nullcontext()

    def threads_for_own_shards(self, threads: int) -> int:
        return threads

    def machines_for(self, place: Location, rank: int) -> Sequence[int]:
        """Those that get a rank's shards, its own first."""
        return (0,)

    def room(self, place: Location, need: Need) -> Room:
        return Room(place, need[0])

    def extend(self, claim: Claim) -> None:
        """Brings a claimed folder to the machines that do not have it."""

    def on_this_machine(self, folder: Location) -> Location | None:
        return folder

    def other_stores(
        self, folder: Location, earlier: Sequence[Location], rank: int, read_back: bool, distrust: bool
    ) -> Sequence[ShardStore]:
        return ()

    def complete(self, folder: Location, shards: Sequence[Mapping[str, int]], indexes: Mapping[str, int]) -> None:
        """Raises unless each machine now has all that it should. `shards` has each rank's, with their sizes."""
