"""Ctrl-C at each point of a save or load on the test device."""

import contextlib
import gc
import itertools
import os
import weakref
from functools import partial

import pytest
import torch
from support.interrupts import is_interrupted
from support.late_gpu import LateGpu, late_gpu
from support.ranks import in_new_process
from support.trees import assert_same, blank, tensors

import shardckpt
from shardckpt.gpu import cuda
from shardckpt.gpu.workspace import GpuWorkspace
from shardckpt.host.buffers import Buffer

WITHIN = (os.path.dirname(cuda.__file__), contextlib.__file__)


def each_point(case):
    """Gives `case` a new device, and a function that interrupts a call, until a call gets through."""
    for point in itertools.count(1):
        with late_gpu(pytest.MonkeyPatch()) as gpu:
            was_interrupted = case(gpu, partial(is_interrupted, point=point, start=cuda.Gpu.record, within=WITHIN))
            gpu.thread.mode = 0  # it may stay relaxed, which docs/gpu.md says
        if not was_interrupted:
            return point


def load_and_start_afresh(run, gpu, interrupt):
    target = blank(shardckpt.read(run))

    def start_afresh():
        for tensor in target.values():
            tensor.fill_(7)
        for stream in gpu.streams:
            stream.run()
        assert all((tensor == 7).all() for tensor in target.values()), "a copy arrived after the call"

    return interrupt(partial(shardckpt.load, target, run), handler=start_afresh)


@pytest.mark.parametrize("shards", [1, 4])
def test_no_upload_outlives_a_load(run, small_shards, shards):
    shardckpt.save(tensors(0, count=shards), run)
    assert in_new_process(each_point, partial(load_and_start_afresh, run)) > 20


def save_and_save_again(run, save, gpu, interrupt):
    model = torch.nn.Linear(4, 4)
    expected = {name: torch.ones_like(tensor) for name, tensor in model.state_dict().items()}
    gpu.train(lambda: model.load_state_dict(expected))

    def save_again():
        path = shardckpt.save({"model": model}, run, keep=1, reuse=False).path
        assert_same(dict(shardckpt.read(path)["model"]), expected, "the save did not wait for the training stream")
        assert gpu.current_stream() is gpu.training

    was_interrupted = interrupt(partial(save, {"model": model}, run, keep=1), handler=save_again)
    shardckpt.wait()
    return was_interrupted


@pytest.mark.slow
@pytest.mark.parametrize("save", [shardckpt.save, partial(shardckpt.save_async, overlap=True)], ids=["sync", "overlap"])
def test_a_save_from_the_handler_follows_the_training_stream(run, save):
    assert in_new_process(each_point, partial(save_and_save_again, run, save)) > 100


def release_at_each_point():
    gc.freeze()  # so that each collection is quick
    for point in itertools.count(1):
        with pytest.MonkeyPatch.context() as patch:
            gpu, buffer = LateGpu(patch), Buffer(4096)
            GpuWorkspace(torch.device("cpu")).pin(buffer)
            mapping = weakref.ref(buffer.view.obj)
            was_interrupted = is_interrupted(buffer.release, point, start=Buffer.release)
            del buffer, gpu.buffers[:]
            gc.collect()
            assert mapping() is not None or not gpu.pinned, point
        if not was_interrupted:
            assert mapping() is None
            return point


def test_memory_stays_mapped_while_it_is_pinned():
    """Or the driver would send the copies for a later buffer at that address to the old pages."""
    assert in_new_process(release_at_each_point) > 20
