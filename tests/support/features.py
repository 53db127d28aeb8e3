"""A small run for each thing that 1.1 added to format 1."""

import dataclasses
import datetime
import decimal
import enum

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils._pytree import keystr, tree_leaves_with_path

import shardckpt
from shardckpt.integrations.dcp import Writer
from support.parallel_engines import Parallel
from support.ranks import on_ranks
from support.trees import network, take_step, training_state

ENGINES = {
    "slices": "zero1+tp2+opaque",
    "copies": "zero1+tp2+drifted",
    "partitions": "zero2+blocks",
    "pipeline": "zero1+pipe2",
    "experts": "zero2+ep2",
}


class Phase(enum.Enum):
    WARM = 1


@dataclasses.dataclass
class Settings:
    phase: Phase | None = None
    began: datetime.date | None = None
    weights: torch.Tensor | None = None


SETTINGS = Settings(Phase.WARM, datetime.date(2026, 1, 2), torch.arange(3.0))


def tensors_by_name(tree):
    return {keystr(path): leaf for path, leaf in tree_leaves_with_path(tree) if isinstance(leaf, torch.Tensor)}


def write_all(root):
    from support.trainers import train

    state = training_state()
    shardckpt.save(state, root / "metrics", step=1, metrics={"loss": 0.5, "tokens": 2**40})
    state["model"][0].weight.data.fill_(torch.nan)
    shardckpt.save(state, root / "nan", step=1)
    shardckpt.save({"settings": SETTINGS, "w": torch.ones(2)}, root / "objects", step=1)
    dcp.save({"w": torch.ones(2), "price": decimal.Decimal("1.5"), "pair": (1, 2)}, storage_writer=Writer(root / "dcp"))
    train(root / "trainer", stop=2)
    (root / "trainer/checkpoint-2/training_args.bin").unlink()  # a pickle, with the paths of the machine in it
    on_ranks(2, _write_on_ranks, root)


def _write_on_ranks(root):
    shardckpt.save(state := training_state(), root / "drifted", step=1)
    torch.manual_seed(dist.get_rank())
    take_step(**state)
    shardckpt.save(state, root / "drifted", step=2, keep=1)
    model = torch.distributed.fsdp.FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    take_step(model, optimizer := torch.optim.AdamW(model.parameters()))
    shardckpt.save({"model": model, "optimizer": optimizer}, root / "fsdp1", step=1)
    for name, kind in ENGINES.items():
        (setup := Parallel(kind, 0)).train(range(2))
        shardckpt.save(setup.engine, root / name)
