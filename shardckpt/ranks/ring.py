"""Some ranks of a team, each of which passes bytes to the next.

They travel over gloo pairs of their own. That works beside any backend, leaves the job's collectives in their order,
and takes two connections a rank, however long the ring is.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardckpt.ranks.link import as_tensor
from shardckpt.ranks.team import Team

_SENDER, _RECEIVER = 0, 1


class Ring:
    """Every member makes it. Failures are RuntimeErrors, and closing it makes the neighbours fail too."""

    def __init__(self, team: Team, name: str, members: Sequence[int]) -> None:
        self.position, self.size = members.index(team.rank), len(members)
        self._pairs: dict[int, Any] = {}
        # Connecting blocks, so neighbours have to begin with the same pair.
        for side in (_RECEIVER, _SENDER) if self.position % 2 else (_SENDER, _RECEIVER):
            sender = (self.position - side) % self.size
            store = team.meeting_place(f"{name}/{sender}")
            self._pairs[side] = dist.ProcessGroupGloo(store, side, 2, timedelta(seconds=team.patience))

    def pass_on(self, to_next: memoryview | None, from_previous: memoryview | None) -> None:
        transfers = []
        if from_previous:
            transfers.append(self._pairs[_RECEIVER].recv([as_tensor(from_previous)], _SENDER, 0))
        if to_next:
            transfers.append(self._pairs[_SENDER].send([as_tensor(to_next)], _RECEIVER, 0))
        for transfer in transfers:
            transfer.wait()

    def close(self) -> None:
        self._pairs.clear()
