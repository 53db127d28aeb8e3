"""FSDP2 that saves and loads through torch.distributed.checkpoint, with shardckpt as the storage.

torchrun --nproc-per-node=2 examples/with_dcp.py runs/dcp 20
torchrun --nproc-per-node=3 examples/with_dcp.py runs/dcp 40
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import shardckpt
from shardckpt.integrations.dcp import Reader, Writer

run, steps = sys.argv[1], int(sys.argv[2])
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
saving_group = dist.new_group(backend="gloo")  # async_save talks while training does

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 50), torch.nn.ReLU(), torch.nn.Linear(50, 1))
fully_shard(model, mesh=dist.init_device_mesh(device, (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


done, saving = 0, None
os.makedirs(run, exist_ok=True)
if any(each.status != "incomplete" for each in shardckpt.checkpoints(run)):
    dcp.load(loaded := state(), storage_reader=(reader := Reader(run)))
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    done = reader.step

for step in range(done + 1, steps + 1):
    inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(step)).to(device)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        if saving:
            saving.result()
        saving = dcp.async_save(state(), storage_writer=Writer(run, step=step, keep=2), process_group=saving_group)
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.4f}")
if saving:
    saving.result()
dist.destroy_process_group()
del saving_group  # ends its threads, which can abort Python's exit so soon after a collective
