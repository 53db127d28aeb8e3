"""What the checkpoints in tests/data/release-2.0 were made of."""

from collections import deque

import torch
import torch.distributed as dist

import shardckpt

ROWS = torch.arange(12 * 50.0).view(12, 50)


def part_of_rows(values):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    start, stop = 12 * rank // ranks, 12 * (rank + 1) // ranks
    return shardckpt.sharded(values[start:stop].clone(), shape=(12, 50), offset=(start, 0))


def long_data():
    return {"memory": deque(((at % 5, "state", at % 2 == 0) for at in range(30_000)), maxlen=50_000), "rows": ROWS}


def own_to_each_rank(rank):
    (model := torch.nn.BatchNorm1d(3)).running_mean.fill_(rank)
    return {"model": model, "offset": 100 * rank, "same": ROWS[0].clone()}
