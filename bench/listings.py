"""The LIST requests of one repeated save to S3, as a proxy counts them, in runs of up to 1,000 checkpoints."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import shardckpt
from bench.buckets import running
from bench.measure import Settings, table, target
from shardckpt.storage.location import locate
from tests.support.proxy import in_front_of
from tests.support.s3_server import S3Server

LENGTHS = (10, 1000)
_HEADING = ("Checkpoints", "Without pruning", "keep=4, keep_every=10", "keep=all of them")


def _save(url: str, step: int, **options: int) -> None:
    shardckpt.save({"w": torch.full((9,), float(step))}, url, step=step, **options)


def _fill(url: str, steps: range, folder: Path) -> None:
    """Saving them on a disk and uploading that is much quicker."""
    for step in steps:
        _save(str(folder), step)

    def upload(file: Path) -> None:
        locate(f"{url}/{file.relative_to(folder)}").write(file.read_bytes())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(upload, folder.glob("*/*")))


def _counts(server: S3Server, length: int) -> list[int]:
    """Each save that prunes finds `length` checkpoints, and deletes one."""
    url, top, counts = f"{server.url}/{length}", 10 * length, []
    _fill(url, range(10, top - 30, 10), server.folder / f"run-{length}")
    with in_front_of(server) as proxy:
        for step in (1, 2):  # a process's first save looks at every checkpoint
            _save(url, top + step)
        _save(url, top + 10)
        for step, options in enumerate(({}, {"keep": 4, "keep_every": 10}, {"keep": length}), top + 11):
            proxy.lines.clear()
            _save(url, step, **options)
            counts.append(len(proxy.listings))
            assert len(locate(url).names()) == length
    return counts


def main(settings: Settings) -> None:
    server = S3Server(settings.folder)
    with running(server):
        rows = [(length, *_counts(server, length)) for length in LENGTHS]
    table(_HEADING, rows)
    for column in range(1, len(_HEADING)):
        target(f"LIST requests, {_HEADING[column]}", max(row[column] for row in rows), at_most=15)
