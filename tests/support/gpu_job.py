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


def main(device, backend, folder, *kinds):
    os.environ.update(LOCAL_RANK="0", DS_ACCELERATOR=device, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(backend)
    for kind in kinds:
        resumes_bit_for_bit(kind, device, Path(folder))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
