"""Readers write to raw addresses, so none may be left at work however often Ctrl-C is pressed."""

import os
import signal
import threading
import time

import pytest
import torch
from support.ranks import in_new_process

import shardckpt
from shardckpt.storage.local import LocalFile

CALLS = {
    "read": lambda run: shardckpt.read(run),
    "load": lambda run: shardckpt.load({"a": torch.zeros(5 << 20), "b": torch.zeros(5 << 20)}, run),
    "convert": lambda run: shardckpt.convert(run, run.parent / "out.pt"),
    "diff": lambda run: shardckpt.diff(run, run.parent / "other"),
}


def reads_left_after_interrupts(run, call):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit SIG_IGN
    read_into, first, at_work = LocalFile.read_into, threading.Lock(), []

    def slow_disk(file, view, position):
        if threading.current_thread() is not threading.main_thread() and first.acquire(blocking=False):
            at_work.append(position)
            for _ in range(3):
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.2)
            at_work.pop()
        return read_into(file, view, position)

    LocalFile.read_into, LocalFile.is_cached = slow_disk, lambda *_: False
    with pytest.raises(KeyboardInterrupt):
        CALLS[call](run)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    return len(at_work)


@pytest.mark.parametrize("call", CALLS)
def test_no_read_outlives_the_call(run, call):
    for folder in (run, run.parent / "other"):
        shardckpt.save({"a": torch.randn(5 << 20), "b": torch.randn(5 << 20)}, folder)
    assert in_new_process(reads_left_after_interrupts, run, call) == 0
