"""Looks at and damages the files of a checkpoint."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"


def shards(folder):
    return sorted(Path(folder).glob("*.safetensors"), key=lambda file: (-file.stat().st_size, file.name))


def file_of_kind(folder, kind):
    return shards(folder)[0] if kind == "shard" else next(Path(folder).glob(f"*{kind}"))


def flip(file, position=-1, bit=0):
    with open(file, "r+b") as opened:
        opened.seek(position, os.SEEK_END if position < 0 else os.SEEK_SET)
        byte = opened.read(1)[0]
        opened.seek(-1, os.SEEK_CUR)
        opened.write(bytes([byte ^ 1 << bit]))


DAMAGE = {
    "empty": lambda file: os.truncate(file, 0),
    "halved": lambda file: os.truncate(file, file.stat().st_size // 2),
    "one byte short": lambda file: os.truncate(file, file.stat().st_size - 1),
    "one bit flipped": flip,
    "missing": os.unlink,
}


def names(folder):
    return sorted(os.listdir(folder))


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
