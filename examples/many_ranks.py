"""FSDP2 that resumes on any number of ranks, and saves when it is told to stop.

torchrun --nproc-per-node=2 examples/many_ranks.py runs/ranks 20
torchrun --nproc-per-node=3 examples/many_ranks.py runs/ranks 40
"""

import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import shardckpt

run, steps = sys.argv[1], int(sys.argv[2])
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 50), torch.nn.ReLU(), torch.nn.Linear(50, 1))
fully_shard(model, mesh=dist.init_device_mesh(device, (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
data = shardckpt.DataLoader(torch.randn(1200, 16), batch_size=48 // dist.get_world_size(), shuffle=True, seed=0)
batches = (batch.to(device) for _ in itertools.count() for batch in data)  # one epoch after another

state = {"model": model, "optimizer": optimizer, "data": data}
with shardckpt.Preemption() as preemption:
    for step in range(shardckpt.resume(state, run) + 1, steps + 1):
        inputs = next(batches)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        stopping = preemption.requested()
        if step % 10 == 0 or stopping:
            shardckpt.save_async(state, run, step=step, keep=2)
            if dist.get_rank() == 0:
                print(f"step {step} loss {loss.item():.4f}")
        if stopping:
            break
    shardckpt.wait()
dist.destroy_process_group()
