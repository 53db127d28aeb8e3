"""Real training stacks on a real GPU: each resumes bit for bit."""

import subprocess
import sys

import pytest
import torch
from support.ranks import free_port
from support.setups import Torch
from support.trees import assert_same, state_dicts, training_state

import shardckpt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"


def job(ranks, backend, folder, kinds):
    if kinds[0].startswith("zero"):
        pytest.importorskip("deepspeed")
    launch = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    arguments = ["-m", "support.gpu_job", DEVICE, backend, folder, *kinds]
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *launch, *arguments], check=True)


@pytest.mark.parametrize(
    "kinds",
    [
        "ddp fsdp tp",
        "zero0 zero1+bf16 zero1+fp16 zero2+bf16 zero2+fp16",
        "zero3+bf16+init zero3+fp16",
        "zero2+bf16+offload zero3+bf16+offload+offload_params",
        "zero2+bf16+fused zero3+bf16+fused",
    ],
)
def test_one_rank_on_nccl(run, kinds):
    job(1, "nccl", run, kinds.split())


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "zero2", "zero3"])
def test_two_ranks_on_gloo_and_then_one(run, kind):
    job(2, "gloo", run, [kind])
    alone = Torch("plain", 1, DEVICE)
    assert shardckpt.resume(alone.target, run / kind / "overlap") == 2
    assert_same(alone.gathered(), torch.load(run / kind / "expected.pt"))


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_with_overlap(run, fused):
    def build(seed):
        model = training_state(seed, steps=0, device=DEVICE)["model"]
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        return {"model": model, "optimizer": optimizer, "scaler": torch.amp.GradScaler(DEVICE, growth_interval=2)}

    def train(model, optimizer, scaler):
        for _ in range(5):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.float16):
                loss = model(torch.randn(4, 6, device=DEVICE)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    train(**(first := build(0)))
    shardckpt.save_async(first, run, step=5, overlap=True)
    train(**first)
    assert shardckpt.resume(second := build(1), run) == 5
    train(**second)
    assert_same(state_dicts(second), state_dicts(first))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("save_options", [None, {"overlap": True}, {"device_budget": 1 << 30}], ids=str)
def test_the_trainer_ends_on_the_weights_of_the_unbroken_stock_run(run, tmp_path, save_options, lora):
    transformers = pytest.importorskip("transformers")
    from support.trainers import train

    settings = {"use_cpu": DEVICE == "cpu", "bf16": True, "lora": lora}
    own = save_options and {"async_save": True, "save_options": save_options}
    unbroken = train(tmp_path / "stock", kind=transformers.Trainer, **settings)
    train(run, stop=4, own=own, **settings)
    assert_same(train(run, True, own=own, **settings), unbroken)
