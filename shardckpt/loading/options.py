"""The options of a load."""

from dataclasses import dataclass

from shardckpt.storage.location import Location
from shardckpt.stream.workers import ProgressCallback


@dataclass(frozen=True)
class ReadOptions:
    dir: Location
    fallback: Location | None
    step: int | None
    strict: bool
    skip: frozenset[str]
    progress: ProgressCallback | None
    resuming: bool
