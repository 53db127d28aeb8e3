"""Each framework with shardckpt and with its own storage, on one rank. Suites `ranks` and `dcp` have several."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from lightning.pytorch.plugins.io import TorchCheckpointIO

import shardckpt
from bench.measure import make_durable
from bench.states import with_adamw
from bench.wide.conversions import llama
from bench.wide.rows import Input, Row, network
from shardckpt.integrations.dcp import Reader, Writer
from shardckpt.integrations.lightning import CheckpointIO
from shardckpt.integrations.transformers import Trainer

Call = Callable[[Path], object]


def _pair(given: Input, name: str, saves: tuple[Call, Call], loads: tuple[Call, Call] | None = None) -> Iterator[Row]:
    ours, theirs = saves

    def durably(path: Path) -> None:
        theirs(path)
        make_durable(path)

    out = given.out / "saved"
    yield Row(f"{name} saves", partial(ours, out), "its own, fsync", partial(durably, out), given.empty_out)
    if loads:
        places = given.saved(f"{name} with ours", ours), given.saved(name, theirs)
        yield Row(f"{name} loads", partial(loads[0], places[0]), "its own", partial(loads[1], places[1]))


def rows(given: Input) -> Iterator[Row]:
    state = with_adamw(network(given.gigabytes / 3))
    plain = {name: each.state_dict() for name, each in state.items()}

    saves = (
        lambda path: dcp.save(plain, storage_writer=Writer(path)),
        lambda path: dcp.save(plain, checkpoint_id=path),
    )
    loads = (
        lambda path: dcp.load(plain, storage_reader=Reader(path)),
        lambda path: dcp.load(plain, checkpoint_id=path),
    )
    yield from _pair(given, "DCP", saves, loads)

    ours, theirs = CheckpointIO(), TorchCheckpointIO()
    saves = (lambda path: CheckpointIO().save_checkpoint(plain, path), partial(theirs.save_checkpoint, plain))
    yield from _pair(given, "Lightning", saves, (ours.load_checkpoint, theirs.load_checkpoint))

    (accelerator := Accelerator(cpu=True)).prepare(*state.values())
    saves = (partial(shardckpt.save, accelerator, step=1), accelerator.save_state)
    yield from _pair(given, "accelerate", saves, (partial(shardckpt.resume, accelerator), accelerator.load_state))
    accelerator.free_memory()

    state = with_adamw(llama(given.gigabytes / 3))
    saves = (_trainers_save(Trainer, state, given.out), _trainers_save(transformers.Trainer, state, given.out))
    yield from _pair(given, "The Trainer", saves)


def _trainers_save(kind: Any, state: dict[str, Any], out: Path) -> Call:
    arguments = transformers.TrainingArguments(str(out / "saved"), use_cpu=True, report_to=[])
    scheduler = torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)
    trainer = kind(state["model"], arguments, optimizers=(state["optimizer"], scheduler))
    return lambda _: trainer._save_checkpoint(trainer.model, None)
