"""torchrun -m support.gpu_job DEVICE BACKEND FOLDER KIND...: setups that resume, on ranks that share one device."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import shardckpt
from support.setups import DeepSpeed, Torch
from support.trees import assert_same

BACKGROUND = {"async": {}, "overlap": {"overlap": True}, "set aside": {"device_budget": 1 << 30}}


def resumes_bit_for_bit(kind, device, folder):
    def build(seed):
        return DeepSpeed(kind, seed) if kind.startswith("zero") else Torch(kind, seed, device)

    for how in ("sync", *BACKGROUND):
        first, run = build(0), folder / kind / how
        first.train(range(2))
        saved = first.gathered()
        if how == "sync":
            shardckpt.save(first.target, run, step=2)
        else:
            shardckpt.save_async(first.target, run, step=2, **BACKGROUND[how])
        losses, second = first.train(range(2, 5)), build(1)
        assert shardckpt.resume(second.target, run) == 2
        assert_same(second.gathered(), saved, f"{kind}, {how}")
        assert second.train(range(2, 5)) == losses, (kind, how)
        assert_same(second.gathered(), first.gathered(), f"{kind}, {how}")
    if dist.get_rank() == 0:
        torch.save(saved, folder / kind / "expected.pt")


def keeps_a_drifted_replica(device, folder):
    """One element of one rank differs, and a kernel that is still queued at the save makes it so."""
    first, second = Torch("ddp", 0, device), Torch("ddp", 1, device)
    for step in range(2):
        busy = torch.randn(4096, 4096, device=device)
        for _ in range(20):
            busy = busy @ busy
        first.module.up.weight.data[3, 4] += step * dist.get_rank()
        shardckpt.save_async(first.target, folder / "drifted", step=step).result()
        shardckpt.load(second.target, folder / "drifted")
        assert_same(second.gathered(), first.gathered())
    assert [each.unequal for each in shardckpt.checkpoints(folder / "drifted")] == [(), ("model.up.weight",)]


def main(device, backend, folder, *kinds):
    os.environ.update(LOCAL_RANK="0", DS_ACCELERATOR=device, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(backend)
    for kind in kinds:
        resumes_bit_for_bit(kind, device, Path(folder))
    if "ddp" in kinds and dist.get_world_size() > 1:
        keeps_a_drifted_replica(device, Path(folder))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
