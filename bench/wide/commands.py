"""Each command from start to end, beside a script that only imports what its stand-in would need."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import shardckpt
from bench.wide.rows import Input, Row


def _python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def rows(given: Input) -> Iterator[Row]:
    if given.is_large:  # the calls' rows have what the size adds
        return
    run, out = given.run(), given.out

    def two_checkpoints() -> None:
        given.empty_out()
        for step in (1, 2):
            shardckpt.save(given.model, out / "run", step=step)

    commands = {
        "ls": [run],
        "inspect": [run],
        "verify": [run],
        "pin": [out / "run"],
        "prune": [out / "run", "--keep", 1],
        "rm": [out / "run", "--step", 1],
        "cp": [run, out / "copy"],
        "diff": [run, run],
        "convert": [run, out / "model.pt"],
        "average": [run, run, out / "mean.safetensors"],
    }
    peer = partial(_python, "-c", "import safetensors.torch")
    for name, arguments in commands.items():
        ours = partial(_python, "-m", "shardckpt", name, *arguments)
        yield Row(f"shardckpt {name}", ours, "import safetensors.torch", peer, two_checkpoints)
