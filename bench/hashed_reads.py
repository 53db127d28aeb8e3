"""The work that a verified load from the page cache cannot avoid, with nothing planned, parsed or compared."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import xxhash

from bench.measure import MIB
from shardckpt.host import machine

_PART_BYTES = 16 * MIB


def hashed_reads(folder: Path) -> Callable[[], None]:
    """Sets memory aside for the folder's shards. The result reads them into it, and hashes each MiB as it arrives."""
    parts = []
    for file in folder.rglob("*.safetensors"):
        memory = torch.ones(file.stat().st_size, dtype=torch.uint8).numpy().data
        parts += [(file, start, memory[start : start + _PART_BYTES]) for start in range(0, len(memory), _PART_BYTES)]

    def read(file: Path, start: int, into: memoryview) -> None:
        descriptor, state = os.open(file, os.O_RDONLY), xxhash.xxh3_128()
        for at in range(0, len(into), MIB):
            os.preadv(descriptor, [into[at : at + MIB]], start + at)
            state.update(into[at : at + MIB])
        os.close(descriptor)

    def read_all() -> None:
        with ThreadPoolExecutor(machine.cores()) as pool:
            list(pool.map(read, *zip(*parts, strict=True)))

    return read_all
