"""Each rank on a FUSE mount of its own, which remembers for a while which names a folder lacks, as NFS does."""

import os

import pytest
import torch
import torch.distributed as dist
from support import mounts
from support.rank_states import rows
from support.ranks import on_ranks

import shardckpt
from shardckpt.ranks.store_team import StoreTeam
from shardckpt.ranks.team import DEFAULT_TIMEOUT

pytestmark = pytest.mark.system


def save_and_resume(paths, timeout):
    path = paths[dist.get_rank()]
    assert not os.path.exists(path / "runs")  # as a script asks before it begins
    dist.barrier()
    for step in (1, 2):
        shardckpt.save({"rows": rows(step)}, path / "runs/a", step=step, keep=1, timeout=timeout)
    if dist.get_rank() == 0:  # so that the other rank meets a folder that it has never seen
        shardckpt.save({"x": torch.full((4,), 3.0)}, path / "runs/a", step=3, alone=True)
    target = {"x": torch.zeros(4)}
    return shardckpt.resume(target, path / "runs/a", timeout=timeout), target["x"].tolist()


@pytest.mark.parametrize("seconds, does_listing_help", [(600, True), (1, False)], ids=["default", "nocto"])
def test_ranks_see_each_other_s_files(tmp_path, seconds, does_listing_help):
    server = tmp_path / "server"
    with mounts.fuse(tmp_path / "a", server) as first, mounts.fuse(tmp_path / "b", server) as second:
        for mount in (first, second):
            mount.fail(remember=(seconds, does_listing_help))
        assert on_ranks(2, save_and_resume, [first.path, second.path], 40) == [(3, [3.0] * 4)] * 2
    assert [each.step for each in shardckpt.checkpoints(server / "runs/a")] == [2, 3]
    assert shardckpt.verify(server / "runs/a").ok


def test_ranks_outwait_the_longest_that_nfs_remembers_by_default():
    assert StoreTeam(None, [0, 1], 0, "save", DEFAULT_TIMEOUT).patience > 60
