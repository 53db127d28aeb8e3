"""What a process keeps between calls."""

import os

import torch
from support.ranks import in_new_process
from support.trees import assert_same, tensors

import shardckpt
from shardckpt.api.session import current_session


def fork_during_a_save(run):
    future, parent = shardckpt.save_async(tensors(1), run / "parent"), current_session()
    if not (child := os.fork()):
        is_fresh = current_session() is not parent and current_session().one_at_a_time.pending is None
        shardckpt.save_async({"t": torch.ones(3)}, run / "child").result()
        os._exit(0 if is_fresh else 1)
    future.result()
    return os.waitpid(child, 0)[1]


def test_a_forked_child_starts_with_a_session_of_its_own(run):
    assert in_new_process(fork_during_a_save, run) == 0
    assert_same([shardckpt.read(run / "parent"), shardckpt.read(run / "child")], [tensors(1), {"t": torch.ones(3)}])
