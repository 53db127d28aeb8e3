"""A job never ends as if it had saved when it has not."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support.ranks import free_port, on_ranks
from support.runs import fill, steps

import shardckpt

pytestmark = pytest.mark.slow
FAILING = """
import atexit, multiprocessing, resource, sys, torch, shardckpt

def save():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return shardckpt.save_async({"w": torch.rand(100_000)}, "run", step=1)

def in_a_worker(method):
    (worker := multiprocessing.get_context(method).Process(target=save)).start()
    worker.join()
    sys.exit(worker.exitcode)

if __name__ == "__main__":
    print("output", end="")
"""


@pytest.mark.parametrize(
    "ending, status",
    [
        ("save()", 1),
        ("save(); sys.exit(0)", 1),
        ("in_a_worker('spawn')", 1),
        ("in_a_worker('fork')", 1),
        ("atexit.register(save)", 1),
        ("save().exception()", 0),
        ("atexit.register(save().exception)", 0),
    ],
)
def test_a_failure_that_nobody_has_seen_sets_the_exit_status(tmp_path, ending, status):
    (tmp_path / "job.py").write_text(f"{FAILING}    {ending}\n")
    job = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (job.returncode, job.stdout, "failed unseen" in job.stderr) == (status, "output", bool(status))


def test_a_pending_save_outlives_its_process_group(run):
    code = """
import sys, time, torch, torch.distributed as dist, shardckpt
dist.init_process_group("gloo", init_method=sys.argv[2], rank=int(sys.argv[3]), world_size=2)
own = shardckpt.per_rank(torch.full((9,), dist.get_rank()))
shardckpt.save_async({"own": own}, sys.argv[1], step=1, timeout=20, progress=lambda *_: time.sleep(0.5))
dist.destroy_process_group()
"""
    address = f"tcp://127.0.0.1:{free_port()}"
    jobs = [subprocess.Popen([sys.executable, "-c", code, run, address, rank]) for rank in "01"]
    assert [job.wait() for job in jobs] == [0, 0] and shardckpt.read(run, rank=1)["own"].eq(1).all()


def with_a_file_store(folder):
    rank = dist.get_rank()
    dist.destroy_process_group()
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for step in (1, 2, 3):
        list(torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork"))
        dist.barrier()
        assert os.path.exists(folder / "store")
        fill(folder / "run", step, timeout=20)


def test_a_forked_worker_leaves_the_job_s_store_alone(tmp_path):
    on_ranks(2, with_a_file_store, tmp_path)
    assert steps(tmp_path / "run") == [1, 2, 3]
