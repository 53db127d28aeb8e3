"""Small runs."""

import msgpack
import torch
import xxhash
import zstandard

import shardckpt


def state(value=0):
    return {"w": torch.full((4,), float(value))}


def fill(run, *steps, **options):
    return [shardckpt.save(state(step), run, step=step, **options).path for step in steps]


def steps(run, **options):
    return [checkpoint.step for checkpoint in shardckpt.checkpoints(run, **options)]


def rewrite_manifest(folder, change, version=1):
    data = (folder / "manifest").read_bytes()
    change(fields := msgpack.unpackb(zstandard.decompress(data[28:])))
    body = version.to_bytes(4, "little") + zstandard.compress(msgpack.packb(fields))
    (folder / "manifest").write_bytes(data[:8] + xxhash.xxh3_128_digest(body) + body)
