"""The exchanges of a load up to the moment when every rank has its bytes, which a load and DCP's reader share."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

from shardckpt.checkpoint.opened import IncompleteFileError, OpenCheckpoint
from shardckpt.checkpoint.unpacking import Wants
from shardckpt.checkpoint.view import Reader, View
from shardckpt.errors import DamagedError
from shardckpt.format import names
from shardckpt.format.manifest import Manifest
from shardckpt.host.workspace import Workspace
from shardckpt.loading.leader import Leader
from shardckpt.loading.messages import (
    Check,
    Damaged,
    LookAround,
    PassOn,
    Prepare,
    Prepared,
    Read,
    ReadTheRest,
    Restore,
    Share,
    Unlike,
)
from shardckpt.loading.options import ReadOptions
from shardckpt.ranks.team import Team

T = TypeVar("T")


class Follower(Protocol):
    """What a rank does on each order."""

    def prepare(self, order: Prepare) -> Prepared | Unlike: ...

    def share(self, order: Share) -> Prepared: ...

    def check(self, order: Check) -> Prepared: ...

    def read(self, order: Read) -> None: ...

    def pass_on(self, order: PassOn) -> str | None:
        """Returns what went wrong."""

    def read_the_rest(self, order: ReadTheRest) -> None: ...


def follow(team: Team, leader: Leader, follower: Follower) -> Restore | None:
    """Until all ranks have read one checkpoint without damage. None where there is none to read."""
    steps: dict[type, tuple[Callable[[Any], object], Callable[[list[Any]], object]]] = {
        LookAround: (leader.look_around, leader.confirm_nothing_is_there),
        Prepare: (follower.prepare, leader.judge),
        Share: (follower.share, leader.judge),
        Check: (follower.check, leader.judge),
        Read: (follower.read, leader.confirm),
        PassOn: (follower.pass_on, leader.confirm_passing),
        ReadTheRest: (follower.read_the_rest, leader.confirm),
    }
    order: object = team.exchange(None, leader.choose)
    while type(order) in steps:
        obey, decide = steps[type(order)]
        order = team.exchange(_unless_damaged(partial(obey, order)), decide)
    return order if isinstance(order, Restore) else None


def viewed(
    order: Prepare, options: ReadOptions, reader: Reader, workspace: Workspace, wants: Wants = lambda _: True
) -> View:
    place = options.places[order.place]
    assert place
    folder = place / order.name if order.name else place
    folder.learn_holders(order.holders or {})
    checkpoint = OpenCheckpoint(folder, Manifest.parse(order.manifest, folder / names.MANIFEST), workspace)
    reader = reader._replace(chosen=options.rank, split_otherwise=frozenset(order.split_otherwise))
    return View(checkpoint, reader, wants=wants)


def _unless_damaged(step: Callable[[], T]) -> T | Damaged:
    try:
        return step()
    except DamagedError as error:
        return Damaged(str(error), is_unproven=isinstance(error, IncompleteFileError))
