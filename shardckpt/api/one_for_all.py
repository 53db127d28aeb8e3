"""Calls that one process makes on a shared folder, and that all ranks make together on a NodeLocal."""

from collections.abc import Callable, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

from shardckpt.api.session import current_session
from shardckpt.run.folders import Checkpoint
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, PathLike, locate
from shardckpt.storage.node_local import NodeLocal

T = TypeVar("T")


def on_the_run(call: str, dir: PathLike | NodeLocal, work: Callable[[Location], T], options: Mapping[str, Any]) -> T:
    """On a NodeLocal the first rank does the work, whose result has to be one that a message can hold."""
    if not isinstance(dir, NodeLocal):
        return work(locate(dir))
    # These import torch, which a listing of a shared folder does without.
    from shardckpt.api.teams import team_for
    from shardckpt.nodes.spread import joined, locate_run

    session, location = current_session(), locate_run(dir)
    with (
        session.one_at_a_time,
        team_for(call, session.store_clients, options) as team,
        explaining(f"look at {location}"),
        joined(location, team, session.workspace),
    ):
        return team.exchange(None, lambda _: work(location))


def public_path(sent: str) -> Path | str:
    return sent if "://" in sent else Path(sent)


def as_message(found: Checkpoint) -> dict[str, Any]:
    return {**vars(found), "path": str(found.path), "created": found.created and found.created.timestamp()}


def checkpoint_from(sent: dict[str, Any]) -> Checkpoint:
    created = sent["created"] and datetime.fromtimestamp(sent["created"], timezone.utc)
    return Checkpoint(**{**sent, "path": public_path(sent["path"]), "created": created})
