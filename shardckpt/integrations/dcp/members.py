"""Makes a team of the ranks in one call of DCP, which does not tell its storage what process group it uses."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.checkpoint import LoadPlan, SavePlan

from shardckpt.api.session import current_session
from shardckpt.api.teams import seconds_of, store_team, team_for
from shardckpt.ranks.team import Team

Plan = TypeVar("Plan", SavePlan, LoadPlan)


@dataclass
class Member:
    """A rank's place in the call. It travels in the plan that DCP's coordinator sends to that rank."""

    position: int
    size: int
    coordinator: int  # its rank in the job
    token: str  # keeps apart calls that run side by side, such as a load during an async_save


def with_members(plans: list[Plan]) -> list[Plan]:
    coordinator = dist.get_rank() if len(plans) > 1 else 0
    # A planner with a cache sends no plan to a rank whose last one still holds, so no token would reach that rank.
    token = os.urandom(8).hex() if all(getattr(plan, "usable", True) for plan in plans) else ""
    return [replace(plan, storage_data=Member(at, len(plans), coordinator, token)) for at, plan in enumerate(plans)]


def team_of(plan: SavePlan | LoadPlan, call: str, options: Mapping[str, Any]) -> Team:
    member, clients, timeout = plan.storage_data, current_session().store_clients, options.get("timeout")
    if not isinstance(member, Member):  # the planner has made a plan of its own
        return team_for(call, clients, options)
    if member.size == 1:
        return Team()
    team = store_team(clients, list(range(member.size)), member.position, call, seconds_of(timeout))
    team.name += f"/dcp/{member.coordinator}/{member.token}"
    member.token = ""  # as it has to be if this plan comes back from a cache
    return team
