"""Runs finetune.py twice, once with a SIGKILL in the middle, and compares the losses. It needs 2 GB of disk."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--save-every", type=int, default=4)
every = parser.parse_args().save_every


def finetune(title: str, run: str, save_every: int, kill: bool = False) -> dict[int, str]:
    print(f"\n{title}", flush=True)
    script, losses = Path(__file__).with_name("finetune.py"), {}
    command = [sys.executable, str(script), run, f"--steps={3 * every}", f"--save-every={save_every}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(f"  {line}", end="", flush=True)
            if line.startswith("step "):
                _, step, _, losses[int(step)] = line.split()
            if kill and line.startswith("Saved "):
                process.kill()
                return losses
    if process.returncode:
        sys.exit(process.returncode)
    return losses


Path("runs").mkdir(exist_ok=True)
with tempfile.TemporaryDirectory(dir="runs") as folder:
    unbroken = finetune("Without a break:", f"{folder}/unbroken", save_every=4 * every)
    shutil.rmtree(f"{folder}/unbroken")
    killed = finetune("Until a SIGKILL:", folder, every, kill=True)
    resumed = finetune("Started again:", folder, every)
if killed | resumed != unbroken or min(resumed) == 1:
    sys.exit("\nThe resumed run differs from the unbroken one.")
print(f"\nResumed after step {min(resumed) - 1}. All {len(unbroken)} losses are equal, bit for bit.")
