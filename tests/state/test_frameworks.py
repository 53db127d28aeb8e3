"""A framework takes part through the protocols alone."""

import re

import pytest
import torch
import torch.distributed as dist
from support.files import ROOT
from support.ranks import on_ranks
from support.trees import assert_same
from torch import nn

import shardckpt
from shardckpt.api.session import current_session
from shardckpt.format.boxes import Box
from shardckpt.frameworks.built_in import built_in
from shardckpt.state.framework import Framework, Frameworks
from shardckpt.state.tensors.kinds import Placement, TensorKind

WHOLE = torch.arange(24.0).view(6, 4)


def row_parallel(whole):
    """A model of the framework that the docs add."""
    names = {each.__name__: each for each in (Box, Framework, Placement, TensorKind)}
    exec(re.search(r"class Rows.*?(?=```)", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)[0], names)
    current_session().frameworks = Frameworks(*built_in(), names["RowParallel"]())
    model, rows = nn.Module(), len(whole) // dist.get_world_size()
    model.weight = nn.Parameter(whole.split(rows)[dist.get_rank()].clone())
    model.weight.whole_shape, model.weight.first_row = tuple(whole.shape), rows * dist.get_rank()
    return model


def save(run):
    shardckpt.save(row_parallel(WHOLE), run)


def load(run):
    shardckpt.load(model := row_parallel(torch.zeros(6, 4)), run)
    return model.weight.data


@pytest.mark.slow
def test_the_one_in_the_docs_is_resharded(run):
    on_ranks(2, save, run)
    assert_same([torch.cat(on_ranks(3, load, run)), shardckpt.read(run)["model"]["weight"]], [WHOLE, WHOLE])
