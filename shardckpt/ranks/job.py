"""What this process knows about the job that it is part of."""

import os

import torch
import torch.distributed as dist

_RANKS_ON_THIS_HOST = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def ranks_on_this_host() -> int:
    counts = (int(value) for name in _RANKS_ON_THIS_HOST if (value := os.environ.get(name, "")).isdigit())
    # Where no launcher says, there may be a rank for each GPU.
    return max(1, next(counts, torch.cuda.device_count() if is_distributed() else 1))


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
