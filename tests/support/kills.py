"""Kills a process that saves in a loop."""

import signal
import time

from support.ranks import processes


def kill_after_a_save(save_forever, run, acknowledged, delay, *arguments):
    """The process is killed `delay` seconds after it has acknowledged one more step."""
    before, child = acknowledged.value, processes.Process(target=save_forever, args=(run, acknowledged, *arguments))
    child.start()
    while acknowledged.value == before and child.is_alive():
        time.sleep(0.001)
    time.sleep(delay)
    child.kill()
    child.join()
    assert child.exitcode == -signal.SIGKILL
