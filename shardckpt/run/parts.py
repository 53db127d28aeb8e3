"""A checkpoint that was saved on several machines' own disks, of which only some may be in this folder."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from shardckpt.checkpoint.opened import read_metadata
from shardckpt.errors import DamagedError, UnsupportedError
from shardckpt.format import names
from shardckpt.format.parts import Part
from shardckpt.storage.interface import Entry
from shardckpt.storage.location import Location
from shardckpt.text import some_of


class Parts(NamedTuple):
    at_hand: str | None = None  # as in "part 1 of 3"; None where all are
    elsewhere: frozenset[str] = frozenset()  # the shards that only the other machines have
    lacking: str | None = None  # says what those are, if there are any
    problem: str | None = None


def parts_in(folder: Location, entries: Mapping[str, Entry], files: Collection[str]) -> Parts:
    """`files` are those that the manifest lists. The notes are read only where a shard is not there."""
    notes = {name: number for name in entries if (number := names.parse_part(name))}
    present = sorted(number for number, _ in notes.values())
    count = max((of for _, of in notes.values()), default=0)
    if len(present) >= count:
        return Parts()
    at_hand = f"part{'s' * (len(present) > 1)} {some_of(present)} of {count}"
    shards = {name for name in files if name.endswith(names.SHARD_SUFFIX)}
    if not (elsewhere := shards - entries.keys()):
        return Parts(at_hand)

    machines: tuple[str, ...] = ()
    for name in notes:
        try:
            with suppress(FileNotFoundError):  # it is being deleted
                held, machines = Part.parse(read_metadata(folder / name, entries[name].size), folder / name)
                elsewhere.difference_update(held)
        except (DamagedError, UnsupportedError) as error:
            return Parts(at_hand, problem=str(error))
    absent = (f"{number} on {machine}" for number, machine in enumerate(machines, 1) if number not in present)
    lacking = (
        f"{folder} is only {at_hand}, and {len(elsewhere)} of its {len(shards)} shards are missing. "
        f"They were saved in part {some_of(absent)}."
    )
    return Parts(at_hand, frozenset(elsewhere), lacking if elsewhere else None)
