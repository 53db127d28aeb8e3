"""Small runs."""

import msgpack
import torch
import xxhash
import zstandard

import shardckpt
from shardckpt.api import session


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


def in_the_fallback(run, spare, step, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr("shardckpt.run.space.is_short", lambda place, _: place.public == run)
        return fill(run, step, fallback=spare, **options)[0]


def overlap(disk, save, other_save):
    """The other job commits between this one's choice of a sequence and its manifest."""

    def before(operation, path):
        if operation == "create" and path.endswith("manifest"):
            disk.heal()
            own = session.current_session()
            session.reset_session()
            other_save()
            session._session = own

    disk.before = before
    save()
