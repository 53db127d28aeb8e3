"""The options of a load."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shardckpt.host.workers import ProgressCallback
from shardckpt.run.selectors import Selector
from shardckpt.storage.location import Location


@dataclass(frozen=True)
class ReadOptions:
    dir: Location
    fallback: Location | None = None
    local: Location | None = None  # a tier whose checkpoints count as the run's own
    physical: Location | None = None  # see locate_physically
    step: Selector = None
    strict: bool = True
    skip: frozenset[str] = frozenset()
    rename: Mapping[str, str] = field(default_factory=dict)
    resize: frozenset[str] = frozenset()
    rank: int | None = None
    progress: ProgressCallback | None = None
    resuming: bool = False
    check_first: bool = False

    @property
    def places(self) -> tuple[Location | None, ...]:
        return self.dir, self.fallback, self.local
