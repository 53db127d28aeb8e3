"""The CUDA path on a real GPU."""

import subprocess
import sys

import pytest
import torch
from support.trees import assert_same, state_dicts, take_step, training_state

import shardckpt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SAVES = {
    "sync": shardckpt.save,
    "async": shardckpt.save_async,
    "streamed": lambda *given, **options: shardckpt.save_async(*given, memory_budget=0, **options),
    "overlap": lambda *given, **options: shardckpt.save_async(*given, overlap=True, **options),
}


def keep_the_stream_busy():
    matrix = torch.randn(4096, 4096, device="cuda")
    for _ in range(50):
        matrix = matrix @ matrix


@pytest.mark.parametrize("how", SAVES)
def test_a_save_waits_for_the_training_stream(run, how):
    tensor = torch.zeros(50_000_000, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_the_stream_busy()
        tensor.fill_(1)
        SAVES[how]({"t": tensor}, run)
        tensor.fill_(2)
    shardckpt.wait()
    assert shardckpt.read(run)["t"].unique().tolist() == [1]


def test_a_load_comes_after_queued_writes(run):
    shardckpt.save({"t": torch.ones(50_000_000)}, run)
    tensor = torch.empty(50_000_000, device="cuda")
    keep_the_stream_busy()
    tensor.fill_(2)
    shardckpt.load({"t": tensor}, run)
    assert tensor.unique().tolist() == [1]


@pytest.mark.parametrize("how", SAVES)
def test_training_with_dropout_resumes_bit_for_bit(run, how):
    first = training_state(0, device="cuda")
    SAVES[how](first, run, step=2)
    take_step(**first)
    second = training_state(1, steps=0, device="cuda")
    shardckpt.resume(second, run)
    take_step(**second)
    assert_same(state_dicts(second), state_dicts(first))


def test_no_full_size_temporary_is_made_on_the_gpu(run):
    saved = {"transposed": torch.randn(16_384, 16_384, device="cuda").T}
    target = {"transposed": torch.zeros(16_384, 16_384, device="cuda", dtype=torch.bfloat16)}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    shardckpt.save(saved, run)
    shardckpt.load(target, run)
    assert torch.cuda.max_memory_allocated() - before <= 256 << 20
    assert torch.equal(target["transposed"], saved["transposed"].bfloat16())


def test_buffers_can_be_released_and_pinned_again(run):
    for step in (1, 2):
        shardckpt.save_async({"t": torch.full((1_000_000,), step, device="cuda")}, run, step=step)
        shardckpt.release_buffers()
        assert shardckpt.read(run)["t"].unique().tolist() == [step]


def test_a_job_whose_only_backend_is_nccl(run, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import os, sys, torch, torch.distributed as dist, shardckpt\n"
        "torch.cuda.set_device(int(os.environ['LOCAL_RANK']) % torch.cuda.device_count())\n"
        "dist.init_process_group('nccl')\n"
        "state = {'t': shardckpt.sharded(torch.ones(2, device='cuda'), shape=[4], offset=[2 * dist.get_rank()])}\n"
        "shardckpt.save_async(state, sys.argv[1], step=1)\n"
        "assert shardckpt.resume(state, sys.argv[1]) == 1\n"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    subprocess.run([*launch, script, run], check=True)
    assert shardckpt.read(run)["t"].tolist() == [1] * 4
