"""Keeps what a copy or a conversion writes as private as what it has read."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from shardckpt.format import names
from shardckpt.run.folders import Committed
from shardckpt.saving.options import WriteOptions
from shardckpt.storage.access import Audience, audience_of, with_contents
from shardckpt.storage.location import Location


def audience_of_sources(origins: Iterable[Location], picked: list[Committed]) -> Audience:
    """`picked` are the checkpoints that were chosen in those of them that are runs."""
    return audience_of(location for origin in origins for location in _read_from(origin, picked))


def _read_from(origin: Location, picked: list[Committed]) -> Iterator[Location]:
    is_a_run = False
    for folder in picked:
        way_up = [folder.location, folder.location.parent, folder.location.parent.parent]
        if origin in way_up:
            is_a_run = True
            yield from way_up[1 : way_up.index(origin) + 1]
            yield from (each for each in with_contents(folder.location, 1) if not names.is_pin(each.name))
    if not is_a_run:
        yield from with_contents(origin)


def private(options: WriteOptions, audience: Audience) -> WriteOptions:
    """The folder is closed before anything is in it. Its files follow, for the day that they are moved or linked."""
    if audience.is_everybody:
        return options

    def close_files(folder: Location) -> None:
        for location in with_contents(folder, 1):
            audience.restrict(location)

    return replace(options, when_claimed=audience.restrict, after_commit=close_files)
