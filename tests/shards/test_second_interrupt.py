"""Our threads use raw addresses, so none may be left at work however often Ctrl-C is pressed."""

import os
import signal
import threading
import time
from functools import partial

import pytest
import torch
from support.ranks import in_new_process

import shardckpt
from shardckpt.shards.writing.live import LiveShard
from shardckpt.storage.local import LocalFile

CALLS = {
    "read": lambda run: shardckpt.read(run),
    "load": lambda run: shardckpt.load({"a": torch.zeros(5 << 20), "b": torch.zeros(5 << 20)}, run),
    "convert": lambda run: shardckpt.convert(run, run.parent / "out.pt"),
    "diff": lambda run: shardckpt.diff(run, run.parent / "other"),
}


def left_after_interrupts(call, owner, method):
    """How many threads are still in a slow `method`, during which Ctrl-C is pressed three times."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit SIG_IGN
    original, first, at_work = getattr(owner, method), threading.Lock(), []

    def slow(*arguments):
        if threading.current_thread() is not threading.main_thread() and first.acquire(blocking=False):
            at_work.append(True)
            for _ in range(3):
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.2)
            at_work.pop()
        return original(*arguments)

    setattr(owner, method, slow)
    with pytest.raises(KeyboardInterrupt):
        call()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    return len(at_work)


def reads_left(run, call):
    LocalFile.is_cached = lambda *_: False
    return left_after_interrupts(partial(CALLS[call], run), LocalFile, "read_into")


@pytest.mark.parametrize("call", CALLS)
def test_no_read_outlives_the_call(run, call):
    for folder in (run, run.parent / "other"):
        shardckpt.save({"a": torch.randn(5 << 20), "b": torch.randn(5 << 20)}, folder)
    assert in_new_process(reads_left, run, call) == 0


def test_no_copy_outlives_save_async(run):
    call = partial(shardckpt.save_async, {"a": torch.ones(4)}, run)
    assert in_new_process(left_after_interrupts, call, LiveShard, "begin_copy") == 0
