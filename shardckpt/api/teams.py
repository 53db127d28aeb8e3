"""Finds the ranks that take part in a call."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardckpt.api.session import Session
from shardckpt.arguments import checked
from shardckpt.errors import UsageError
from shardckpt.ranks.clients import StoreClients
from shardckpt.ranks.job import is_distributed
from shardckpt.ranks.store_team import StoreTeam
from shardckpt.ranks.team import DEFAULT_TIMEOUT, Team
from shardckpt.state.pytorch import default_store, has_a_store


def seconds_of(timeout: float | timedelta | None) -> float:
    if timeout is None:
        return DEFAULT_TIMEOUT
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def team_for(call: str, clients: StoreClients, options: Mapping[str, Any]) -> Team:
    """By the caller's `group`, `alone` and `timeout`."""
    options = checked({name: options.get(name) for name in ("group", "alone", "timeout")})
    group, seconds = options["group"], seconds_of(options["timeout"])
    if options["alone"] or not is_distributed():
        return Team()
    if dist.get_rank(group) < 0:
        raise UsageError(f"Rank {dist.get_rank()} is not in the group that was passed.")
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    if len(ranks) == 1:
        return Team()
    return store_team(clients, ranks, dist.get_rank(group), call, seconds)


def store_team(clients: StoreClients, ranks: list[int], rank: int, call: str, seconds: float) -> StoreTeam:
    return StoreTeam(own_store(clients), ranks, rank, call, seconds, server=default_store())


def own_store(clients: StoreClients) -> Any:
    return clients.of(dist.group.WORLD, default_store())


def shared_store(session: Session) -> Any:
    """None without other ranks, and in a forked child of one, which must leave its parent's connection alone."""
    if not is_distributed() or dist.get_world_size() == 1 or dist.group.WORLD is session.inherited_job:
        return None
    return default_store() if has_a_store() else None
