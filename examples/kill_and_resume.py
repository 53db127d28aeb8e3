"""Runs finetune.py twice, once with a SIGKILL in the middle, and compares the losses. It needs 2 GB of disk."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--save-every", type=int, default=4)
every = parser.parse_args().save_every


def finetune(title: str, run: str, save_every: int, kill_after: int | None = None) -> dict[int, str]:
    print(f"\n{title}", flush=True)
    script, losses = Path(__file__).with_name("finetune.py"), {}
    command = [sys.executable, str(script), run, f"--steps={3 * every}", f"--save-every={save_every}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(f"  {line}", end="", flush=True)
            if line.startswith("step "):
                _, step, _, losses[int(step)] = line.split()
            if kill_after in losses:
                process.kill()
                return losses
    if process.returncode:
        sys.exit(process.returncode)
    return losses


Path("runs").mkdir(exist_ok=True)
with tempfile.TemporaryDirectory(dir="runs") as folder:
    unbroken = finetune("Without a checkpoint:", folder, save_every=4 * every)
    killed = finetune("Until a SIGKILL:", folder, every, kill_after=every + 1)
    resumed = finetune("Started again:", folder, every)
if killed | resumed != unbroken or min(resumed) == 1:
    sys.exit("\nThe resumed run differs from the unbroken one.")
print(f"\nResumed after step {min(resumed) - 1}. All {len(unbroken)} losses are equal, bit for bit.")
