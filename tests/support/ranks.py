"""Runs a function in real processes, joined by gloo over 127.0.0.1."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["support.preload"])
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(Path(__file__).parents[1]), os.getenv("PYTHONPATH"))))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(rank, world, port, folder, environment, call):
    os.setpgid(0, 0)  # so that its own children end with it
    os.environ.update(environment)
    with open(f"{folder}/{rank}.stderr", "ab") as stderr:
        os.dup2(stderr.fileno(), 2)
    faulthandler.enable()
    try:
        if world:
            size = str(world)
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
            os.environ.update(LOCAL_SIZE=size, MASTER_PORT=str(port))
            dist.init_process_group("gloo", timeout=timedelta(seconds=300))
        function, arguments = pickle.loads(call)
        outcome = {"result": function(*arguments)}
    except BaseException:
        outcome = {"error": f"rank {rank}: {traceback.format_exc()}"}
    torch.save(outcome, f"{folder}/{rank}.tmp")
    os.rename(f"{folder}/{rank}.tmp", f"{folder}/{rank}")
    time.sleep(600)  # until all are done: the first rank hosts the store


def _last_words(folder, rank):
    """The cause of a crash and every thread's stack, which a log that is cut short would lose."""
    said = Path(f"{folder}/{rank}.stderr").read_text(errors="replace")
    return said.partition("\nExtension modules:")[0][-6000:]


def on_ranks(world, function, *arguments, environment=None, dying=()):
    """Each rank's result. A world of 0 is one new process without torch.distributed.

    It raises if a rank raises or crashes. The ranks in `dying` must crash instead, and their result is None.
    """
    with tempfile.TemporaryDirectory() as folder:
        # Pickled here, or multiprocessing would put each tensor in shared memory.
        shared = (world, free_port(), folder, environment or {}, pickle.dumps((function, arguments)))
        ranks = [processes.Process(target=_rank, args=(rank, *shared)) for rank in range(world or 1)]
        results = {}
        try:
            for process in ranks:
                process.start()
            while len(results) < len(ranks):
                time.sleep(0.01)
                for rank, process in enumerate(ranks):
                    alive = process.is_alive()
                    if rank not in results and os.path.exists(f"{folder}/{rank}"):
                        outcome = torch.load(f"{folder}/{rank}", weights_only=False)
                        assert "error" not in outcome, outcome["error"]
                        assert rank not in dying, f"rank {rank} was meant to die, and returned"
                        results[rank] = outcome["result"]
                    elif rank not in results and not alive:
                        death = f"rank {rank} died with exit code {process.exitcode}"
                        assert rank in dying, f"{death}:\n{_last_words(folder, rank)}"
                        results[rank] = None
        finally:
            for process in ranks:
                if process.pid:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.kill()
                    process.join()
            for stderr in sorted(Path(folder).glob("*.stderr")):
                sys.stderr.write(stderr.read_text(errors="replace"))
    return [results[rank] for rank in range(len(ranks))]


def in_new_process(function, *arguments):
    return on_ranks(0, function, *arguments)[0]
