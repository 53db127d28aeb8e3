"""The options of a save, checked before anything else happens."""

from dataclasses import dataclass, field

from shardckpt.errors import UsageError
from shardckpt.run.pins import DEFAULT_PIN, pin_file
from shardckpt.run.retention import Retention
from shardckpt.saving.messages import FolderRef
from shardckpt.storage.location import Location
from shardckpt.stream.workers import ProgressCallback


@dataclass(frozen=True)
class WriteOptions:
    dir: Location
    fallback: Location | None = None
    reuse_from: Location | None = None
    reuse: bool = True
    retention: Retention = field(default_factory=Retention)
    pin: bool | str = False
    compress: bool = False
    verify: bool = False
    wait_for_space: float = 0
    progress: ProgressCallback | None = None

    def __post_init__(self) -> None:
        if self.pin_label:
            pin_file(self.pin_label)
        if not isinstance(self.wait_for_space, int | float) or not self.wait_for_space >= 0:
            raise UsageError(f"wait_for_space is a number of seconds, not {self.wait_for_space!r}.")
        if self.fallback == self.dir:
            raise UsageError(f"fallback must be another folder than {self.dir}.")
        if self.progress is not None and not callable(self.progress):
            raise UsageError("progress is a function of (bytes done, bytes in all).")

    @property
    def pin_label(self) -> str | None:
        return DEFAULT_PIN if self.pin is True else self.pin or None

    @property
    def places(self) -> tuple[Location | None, ...]:
        return self.dir, self.fallback, self.reuse_from

    def reference_to(self, folder: Location) -> FolderRef:
        if folder.parent in self.places:
            return FolderRef(self.places.index(folder.parent), folder.name)
        return FolderRef(self.places.index(folder), "")

    def located(self, reference: FolderRef) -> Location:
        place = self.places[reference.place]
        assert place
        return place / reference.name if reference.name else place
