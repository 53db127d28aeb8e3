"""What a save or load changes in a model or in torch for a moment is put back, wherever Ctrl-C comes."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from support.interrupts import is_interrupted
from support.language_models import tiny_mixtral
from support.parallel_engines import Parallel
from support.ranks import on_ranks
from support.trees import assert_same, frozen
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

import shardckpt
from shardckpt.api.session import current_session
from shardckpt.frameworks import fsdp1
from shardckpt.frameworks.deepspeed import arrangement
from shardckpt.frameworks.huggingface import pretrained
from shardckpt.ranks.team import Team
from shardckpt.saving.rank_state import state_of
from shardckpt.shards import joint
from shardckpt.state import temporary
from shardckpt.state.target import Target
from shardckpt.state.tensors.marks import DECLARATION

pytestmark = pytest.mark.slow
FILES = tuple(module.__file__ for module in (contextlib, temporary, fsdp1, arrangement))


def captured(target):
    return state_of(Target(target, current_session().frameworks), Team(), False, current_session().workspace)


def points_without_a_trace(call, start, look, files=FILES):
    """It also looks inside the `except`, where a program saves once more."""
    before = look()

    def check():
        assert look() == before, point

    for point in itertools.count(1):
        was_interrupted = is_interrupted(call, point, start, files, handler=check)
        check()
        if not was_interrupted:
            return point


def interrupt_fsdp1(run, use_orig_params):
    def look():
        tables = ("_parameters", "_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_post_hooks")
        keys = [list(getattr(module, table)) for module in model.modules() for table in tables]
        return keys, list(map(id, model.parameters()))

    inner = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    inner.register_load_state_dict_post_hook(lambda *_: None)  # so that a load calls load_state_dict
    model = FullyShardedDataParallel(inner, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    shardckpt.save(model, run)
    calls = (lambda: captured(model), lambda: shardckpt.load(model, run))
    points = [points_without_a_trace(call, fsdp1.Units.__init__, look) for call in calls]
    assert_same(dict(model.state_dict()), expected)
    return min(points)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_an_fsdp1_model_keeps_its_parameters_and_hooks(run, use_orig_params):
    assert on_ranks(1, interrupt_fsdp1, run, use_orig_params)[0] > 40


def interrupt_slices(run):
    def look():
        return [getattr(parameter, DECLARATION, None) for parameter in engine.module.parameters()]

    def capture_alone():
        with contextlib.suppress(shardckpt.RankError):  # it has captured by then, and then misses the other slice
            captured(engine)

    engine = Parallel("zero0+tp2", 0).engine
    shardckpt.sharded(engine.module[3].row.weight, shape=(8, 12), offset=(0, 6 * dist.get_rank()))
    shardckpt.per_rank(engine.module[3].row.bias)
    shardckpt.save(engine, run)
    calls = (capture_alone, lambda: shardckpt.load(engine, run, alone=True))
    return min(points_without_a_trace(call, arrangement.Arrangement.apply, look) for call in calls)


def test_tensor_parallel_slices_keep_their_marks(run):
    pytest.importorskip("deepspeed")
    assert min(on_ranks(2, interrupt_slices, run)) > 40


def interrupt_pretrained(run):
    def look():
        return torch.overrides.has_torch_function((plain,)), torch.get_default_dtype(), torch.get_rng_state().tolist()

    tiny_mixtral().save_pretrained(run / "folder")
    shardckpt.convert(run / "folder", run / "converted")
    model, plain = tiny_mixtral(1), torch.ones(1)
    torch.set_default_dtype(torch.float64)  # transformers sets its own for the build
    files = tuple(module.__file__ for module in (contextlib, torch.overrides, pretrained, joint))
    points = points_without_a_trace(lambda: shardckpt.load(model, run / "converted"), pretrained._built, look, files)
    torch.set_default_dtype(torch.float32)
    assert_same(frozen(model), frozen(tiny_mixtral()))
    return points


def test_asking_transformers_for_a_models_names_leaves_torchs_settings(run):
    pytest.importorskip("transformers")
    assert on_ranks(1, interrupt_pretrained, run)[0] > 40
