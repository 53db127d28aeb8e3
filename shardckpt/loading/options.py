"""The options of a load."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shardckpt.errors import UsageError
from shardckpt.host.workers import ProgressCallback
from shardckpt.run.selectors import Selector
from shardckpt.storage.location import Location


@dataclass(frozen=True)
class ReadOptions:
    dir: Location
    fallback: Location | None = None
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

    def __post_init__(self) -> None:
        rename = self.rename
        if not isinstance(rename, Mapping) or not all(isinstance(x, str) and x for x in (*rename, *rename.values())):
            raise UsageError(
                'rename maps dotted paths in the checkpoint to those in the target: {"model.a": "model.b"}.'
            )
        if not all(isinstance(name, str) for name in self.resize):
            raise UsageError('resize is a list of dotted paths in the target: ["model.embed.weight"].')
