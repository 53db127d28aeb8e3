"""The GPU path on about 14 GB, with every file on a RAM disk. On the CPU it runs too, but only as a smoke test."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from bench.cuda import comparing, lora, snapshot, training, transfers
from bench.measure import Settings, in_fresh_processes

DEFAULT_GB = 14.0


def main(settings: Settings) -> None:
    size = settings.size or DEFAULT_GB
    if (free := shutil.disk_usage(settings.ram_disk).free / 1e9) < 1.2 * size:
        raise SystemExit(f"{settings.ram_disk} has only {free:.1f} GB free. Pass another --ram-disk or a lower --size.")
    if settings.device == "cpu":
        print("The state is on the CPU, so these ratios say nothing about a GPU.", flush=True)
    else:
        print(torch.cuda.get_device_name(settings.device), flush=True)
    # In a process of its own, a part finds nothing pinned or planned, and all of the GPU's memory free.
    for part in (snapshot, comparing, training, transfers, lora):
        with tempfile.TemporaryDirectory(dir=settings.ram_disk) as folder:
            in_fresh_processes(0, part.main, replace(settings, folder=Path(folder), size=size))
