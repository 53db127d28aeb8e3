"""Finds the ranks that take part in a call."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardckpt.errors import UsageError
from shardckpt.ranks.clients import StoreClients
from shardckpt.ranks.job import is_distributed
from shardckpt.ranks.store_team import StoreTeam
from shardckpt.ranks.team import DEFAULT_TIMEOUT, Team
from shardckpt.state.pytorch import default_store


def seconds_of(timeout: float | timedelta | None) -> float:
    if timeout is None:
        return DEFAULT_TIMEOUT
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise UsageError(f"timeout is a positive number of seconds, not {timeout!r}.")
    return seconds


def team_for(call: str, clients: StoreClients, options: Mapping[str, Any]) -> Team:
    """By the caller's `group`, `alone` and `timeout`."""
    group, seconds = options.get("group"), seconds_of(options.get("timeout"))
    if options.get("alone") or not is_distributed():
        return Team()
    if dist.get_rank(group) < 0:
        raise UsageError(f"Rank {dist.get_rank()} is not in the group that was passed.")
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    if len(ranks) == 1:
        return Team()
    return StoreTeam(clients.of(dist.group.WORLD, default_store()), ranks, dist.get_rank(group), call, seconds)
