"""torchrun -m support.local_job FOLDER LOCAL STEPS: a loop whose first rank writes each loss to FOLDER/losses."""

import os
import sys
from pathlib import Path

os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import torch.distributed as dist

import shardckpt
from support.setups import build

folder, local, steps = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo")
setup = build("fsdp", seed=os.getpid() if (folder / "losses").exists() else 0)
with shardckpt.Checkpointer(setup.target, folder / "run", every=5, local=local, local_every=1) as run:
    for step in range(run.start, steps):
        (loss,) = setup.train([step])
        if dist.get_rank() == 0:
            with open(folder / "losses", "a") as losses:
                print(repr(loss), file=losses)
        run.step(step + 1)
dist.barrier()
dist.destroy_process_group()
