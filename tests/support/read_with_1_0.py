"""python read_with_1_0.py OUT RUN...: what the shardckpt on the path makes of each run."""

import sys

import torch
from torch.utils._pytree import keystr, tree_leaves_with_path

import shardckpt

found = {"package": shardckpt.__file__}
for run in sys.argv[2:]:
    statuses = [each.status for each in shardckpt.checkpoints(run)]
    findings, leaves = shardckpt.verify(run).findings, tree_leaves_with_path(shardckpt.read(run, rank=0))
    found[run] = statuses, list(map(str, findings)), {keystr(at): x for at, x in leaves if torch.is_tensor(x)}
torch.save(found, sys.argv[1])
