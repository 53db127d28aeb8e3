"""The CUDA path on a real GPU. test_devices.py has the twins that run anywhere."""

import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from support.ranks import free_port
from support.subclasses import wrapped
from support.trees import assert_same, mixed, state_dicts, take_step, training_state
from torch import nn

import shardckpt
from shardckpt.gpu import cuda

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SAVES = {
    "sync": shardckpt.save,
    "async": shardckpt.save_async,
    "streamed": lambda *given, **options: shardckpt.save_async(*given, memory_budget=0, **options),
    "set aside": lambda *given, **options: shardckpt.save_async(*given, device_budget=1 << 30, **options),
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


@pytest.mark.parametrize("how", SAVES)
def test_wrappers_are_saved_as_their_values(run, how):
    SAVES[how](model := wrapped(values := torch.randn(30, 40, device="cuda")), run)
    assert_holds(run, dict.fromkeys(model.state_dict(), values.cpu()))


@pytest.mark.parametrize("how", SAVES)
def test_any_tensors_are_saved_and_loaded_bit_for_bit(run, how):
    def state(seed):
        return {**mixed(seed, "cuda"), "across windows": torch.randn(3001, 3001, device="cuda")}

    SAVES[how](saved := state(0), run)
    shardckpt.load(target := state(1), run)
    assert_same(target, saved)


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


def wide_model(width=4096):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(6))).cuda()


def on_the_host(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def assert_holds(run, weights):
    assert_same(shardckpt.read(run, keys=["model"])["model"], weights, exact_types=False)


class Graphed:
    """A whole training step in one CUDA graph."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model, self.batch = wide_model(), torch.ones(8, 4096, device="cuda")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), capturable=True)
        self.state, self.graph = {"model": self.model, "optimizer": self.optimizer}, torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            self.step()
        torch.cuda.synchronize()
        self.optimizer.zero_grad()
        with torch.cuda.graph(self.graph):
            self.step()

    def step(self):
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()

    def replay(self, steps):
        for _ in range(steps):
            self.graph.replay()


def test_overlap_beside_graph_replays(run):
    training = Graphed(0)
    for _ in range(2):  # the second has its buffers ready
        expected, future = on_the_host(training.model), shardckpt.save_async(training.state, run, overlap=True)
        training.replay(200)
        assert_holds(future.result().path, expected)


def test_overlap_beside_writes_through_data(run, tmp_path):
    model = wide_model()
    shardckpt.save_async(model, tmp_path / "warm").result()
    expected, future = on_the_host(model), shardckpt.save_async(model, run, overlap=True)
    for parameter in list(model.parameters()) * 200:
        parameter.data.mul_(0.999)
    if isinstance(future.exception(), shardckpt.UsageError):
        assert not list(run.rglob("manifest"))
    else:
        assert_holds(future.result().path, expected)


def test_a_resume_under_a_captured_graph(run):
    first, second = Graphed(0), Graphed(1)
    first.replay(5)
    shardckpt.save(first.state, run, step=5)
    shardckpt.resume(second.state, run)
    first.replay(3)
    second.replay(3)
    assert_same(state_dicts(second.state), state_dicts(first.state))


@pytest.mark.parametrize("how", ["overlap", "set aside"])
def test_a_capture_during_a_background_save(run, how):
    model, ones, graph = wide_model(), torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    expected, future = on_the_host(model), SAVES[how](model, run)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        twos = ones + 1
        time.sleep(2)
        graph.capture_end()
    graph.replay()
    assert twos.sum() == 16
    assert_holds(future.result().path, expected)


def test_a_refused_pin_warns_and_leaves_no_error_for_the_next_kernel(run, monkeypatch, caplog):
    pin = cuda.Gpu.pin
    monkeypatch.setattr(cuda.Gpu, "pin", lambda gpu, address, size: pin(gpu, 0, size))
    shardckpt.save_async(model := wide_model(64), run).result()
    assert (torch.ones(8, device="cuda") + 1).sum() == 16 and caplog.text.count("refused to pin") == 1
    assert_holds(run, on_the_host(model))


@pytest.mark.parametrize("how", SAVES)
def test_a_frozen_weight_that_is_negated_or_permuted_is_saved_again(run, how):
    model = wide_model(1024).requires_grad_(False)
    weight = model[0].weight.copy_(torch.eye(1024))
    for change in (weight.clone, weight.clone, weight.neg_, lambda: weight.copy_(weight.flip(0))):
        change()
        SAVES[how](model, run)
        shardckpt.wait()
        assert_holds(run, on_the_host(model))


@pytest.mark.parametrize("offload", [False, True])
def test_fsdp2_from_the_meta_device_with_and_without_cpu_offload(run, offload, monkeypatch):
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("cuda:nccl,cpu:gloo", f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)
    try:
        saved, batch = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).cuda().eval(), torch.ones(1, 8, device="cuda")
        shardckpt.save(saved, run)
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval()
        shardckpt.load(fully_shard(model, offload_policy=CPUOffloadPolicy() if offload else OffloadPolicy()), run)
        assert torch.equal(model(batch), saved(batch))
        model.reshard()
        weight, optimizer = model[0].weight, torch.optim.SGD(model.parameters())
        optimizer.state[weight]["rows"] = weight.detach().mean(1, keepdim=True)
        shardckpt.save({"model": model, "optimizer": optimizer}, run)
        optimizer.state.clear()
        shardckpt.load({"model": model, "optimizer": optimizer}, run)
        assert optimizer.state[weight]["rows"].to_local().is_cuda != offload
    finally:
        dist.destroy_process_group()


def test_scalar_state_from_the_cpu_joins_a_capturable_optimizer(run):
    first, second = (training_state(steps=0, device=device)["model"] for device in ("cpu", "cuda"))
    take_step(first, optimizer := torch.optim.NAdam(first.parameters()))
    shardckpt.save({"model": first, "optimizer": optimizer}, run)
    optimizer = torch.optim.NAdam(second.parameters(), capturable=True)
    shardckpt.load({"model": second, "optimizer": optimizer}, run)
    assert all(value.is_cuda for fields in optimizer.state.values() for value in fields.values())
    take_step(second, optimizer)
