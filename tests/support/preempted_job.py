"""torchrun -m support.preempted_job KIND FOLDER STEPS: a loop whose first rank writes each loss to FOLDER/losses."""

import os
import sys
import time
from pathlib import Path

import torch.distributed as dist

import shardckpt
import support.preload  # noqa: F401
from support.setups import build

kind, folder, steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo")
setup = build(kind, seed=os.getpid() if (folder / "run").exists() else 0)
with shardckpt.Checkpointer(setup.target, folder / "run", until=steps) as run, open(folder / "losses", "a") as losses:
    for step in range(run.start, steps):
        (loss,) = setup.train([step])
        if dist.get_rank() == 0:
            print(step, repr(loss), file=losses, flush=True)
        time.sleep(0.05 * (not run.start))
        run.step(step + 1)
dist.destroy_process_group()
