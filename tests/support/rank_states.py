"""State that is split over ranks or differs between them, and a look at how a rank's call fails."""

import logging
import time

import torch
import torch.distributed as dist
from torch import nn

import shardckpt
from support.trees import assert_same


def rows(value=None):
    """This rank's part of a 12x5 tensor."""
    full = torch.arange(60.0).view(12, 5) if value is None else torch.full((12, 5), float(value))
    share = 12 // dist.get_world_size()
    start = share * dist.get_rank()
    return shardckpt.sharded(full[start : start + share].clone(), shape=(12, 5), offset=(start, 0))


def failure_of(call, *arguments, **options):
    start = time.monotonic()
    try:
        call(*arguments, **options)
    except Exception as error:
        return type(error), str(error), time.monotonic() - start


class Holder:
    """An object that takes whatever state it is given."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def warnings_of(call, *arguments):
    found, handler = [], logging.Handler()
    handler.emit = lambda record: found.append(record.getMessage())
    logging.getLogger("shardckpt").addHandler(handler)
    call(*arguments)
    return " ".join(found)


def save_mixed(run):
    norm = nn.BatchNorm1d(2)
    norm.running_mean += dist.get_rank() + 1
    state = {"rows": rows(), "same": {"lr": 0.1}, "position": dist.get_rank() * 10, "norm": norm}
    torch.manual_seed(dist.get_rank())
    shardckpt.save(state, run, step=1)
    return torch.rand(1).item()


def load_mixed(run, skip):
    target = {"rows": rows(0), "same": None, "position": None, "norm": nn.BatchNorm1d(2)}
    torch.manual_seed(99)
    if failure := failure_of(shardckpt.resume, target, run, skip=skip):
        return failure[1]
    mean = torch.ones(2) + dist.get_rank() * (dist.get_world_size() == 2)  # at another world size, the first rank's
    assert_same([target["rows"], target["same"], target["norm"].running_mean], [rows(), {"lr": 0.1}, mean])
    return target["position"], torch.rand(1).item()
