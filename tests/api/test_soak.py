import gc
import os
import threading

import pytest
import torch
from support.ranks import in_new_process
from support.trees import take_step, training_state

import shardckpt

psutil = pytest.importorskip("psutil")


def soak(run, how):
    state, samples = {**training_state(), "large": torch.zeros(300_000)}, []
    for step in range(1, 501):
        take_step(state["model"], state["optimizer"])
        state["large"] += 1
        if how == "sync":
            shardckpt.save(state, run, step=step, keep=3, metrics={"loss": 1 / step}, keep_best="min:loss")
        else:
            shardckpt.save_async(state, run, step=step, keep=3, overlap=step % 2 == 0)
        if step in (100, 500):
            shardckpt.wait()
            gc.collect()
            disk = sum(file.stat().st_size for file in run.rglob("*"))
            process = psutil.Process()
            counts = (threading.active_count(), process.num_fds(), len(os.listdir(run)))
            samples.append((counts, disk, process.memory_info().rss, len(gc.get_objects())))
    return samples


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sync", "async"])
def test_500_saves_leave_memory_threads_descriptors_and_disk_flat(run, how):
    (counts, disk, memory, objects), late = in_new_process(soak, run, how)
    print(counts, disk, memory, objects, late)
    assert late[0] == counts and counts[2] == 3
    assert late[1] < 1.01 * disk and late[2] < memory + (8 << 20) and late[3] < objects + 200
