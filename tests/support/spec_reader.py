"""A reader written from spec/format.md alone. It imports nothing of shardckpt."""

import collections
from functools import reduce
from operator import getitem
from pathlib import Path

import msgpack
import numpy as np
import torch
import xxhash
import zstandard

CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS = {"dict": dict, "odict": collections.OrderedDict, "counter": collections.Counter}


def digest(data):
    return xxhash.xxh3_128_digest(data)


def unwrap(data, magic):
    assert data[:8] == magic and data[8:24] == digest(data[24:]) and data[24:28] == b"\x01\0\0\0"
    return msgpack.unpackb(zstandard.decompress(data[28:]))


def shard_name(shard):
    return digest(shard["header_digest"] + shard["digests"]).hex() + ".safetensors"


def shard_data(folder, shard):
    stored = (folder / shard_name(shard)).read_bytes()
    position, data = shard["header_size"], b""
    assert position % 4096 == 0 and digest(stored[:position]) == shard["header_digest"]
    for number, start in enumerate(range(0, shard["data_size"], shard["chunk_size"])):
        chunk = bytearray(min(shard["chunk_size"], shard["data_size"] - start))
        sizes = shard["compressed"][1][number] if shard["compressed"] else [len(chunk)]
        assert digest(stored[position : position + sum(sizes)]) == shard["digests"][16 * number :][:16]
        for k, size in enumerate(sizes):
            plane = stored[position : position + size]
            chunk[k :: len(sizes)] = plane if size == len(chunk) // len(sizes) else zstandard.decompress(plane)
            position += size
        data += chunk
    assert position == len(stored)
    return data


def decode(value, tensors):
    """Tags that name a type of torch or NumPy come back as (tag, value)."""
    if not isinstance(value, list):
        return value
    tag, items = value[0], [decode(item, tensors) for item in value[1:]]
    if tag in MAPPINGS:
        return MAPPINGS[tag](dict(zip(items[::2], items[1::2], strict=True)))
    if tag in CONTAINERS:
        return CONTAINERS[tag](items)
    if tag == "packed":
        return decode(msgpack.unpackb(items[0].numpy().tobytes()), tensors)
    if tag == "tensor":
        return tensors[items[0]]
    return int.from_bytes(items[0], "little", signed=True) if tag == "int" else (tag, *items)


def read(folder):
    """The shared tree, and what each rank had at each path of the copies."""
    folder = Path(folder)
    manifest = unwrap((folder / "manifest").read_bytes(), b"SHRDCKPM")
    assert manifest["digest"] == "xxh3-128" and set(manifest["requires"]) <= {"zstd-planes", "copies", "packed"}
    assert all((folder / name).stat().st_size == size for name, size in manifest["files"].items())
    contents = msgpack.unpackb(manifest["contents"])
    tensors = {
        number: torch.empty(contents["layouts"][layout][0], dtype=getattr(torch, dtype))
        for number, (dtype, layout, _, _) in enumerate(contents["tensors"])
    }
    own_values = []
    for name in manifest["indexes"]:
        stored = (folder / name).read_bytes()
        assert name == digest(stored).hex() + ".index"
        index = unwrap(stored, b"SHRDCKPI")
        for position, (dtype, shape, *_) in enumerate(index["own_tensors"]):
            tensors[-1 - position] = torch.empty(shape, dtype=getattr(torch, dtype))
        for shard in index["shards"]:
            data, start = shard_data(folder, shard), 0
            for number, box, length in shard["pieces"]:
                offset, size = index["boxes"][box]
                piece = torch.frombuffer(bytearray(data[start : start + length]), dtype=tensors[number].dtype)
                tensors[number][tuple(slice(at, at + n) for at, n in zip(offset, size, strict=True))] = piece.view(size)
                start += length
        own_values.append(decode(index["own_values"], tensors))
    tree, by_rank = decode(contents["tree"], tensors), [{} for _ in own_values]
    for path, _, sources, _ in contents.get("copies", {}).get("entries", ()):
        path = decode(path, tensors)
        for rank, source in enumerate(np.frombuffer(contents["copies"]["sources"][sources], "<i4")):
            if source != -2:
                by_rank[rank][path] = reduce(getitem, path, tree) if source == -1 else own_values[source][path]
    return tree, by_rank


def omitted_digest(tensor):
    words = np.frombuffer(tensor.numpy().tobytes(), f"<i{min(tensor.element_size(), 4)}").reshape(*tensor.shape, -1)
    total = 0
    for place, word in np.ndenumerate(words):
        term = int(word)
        for axis, coordinate in enumerate(place):
            x = (coordinate + axis * 2**48 + 1) * 0x9E3779B97F4A7C15 % 2**64
            x = (x ^ x >> 32) * 0xBF58476D1CE4E5B9 % 2**64
            term *= (x ^ x >> 32) | 1
        total += term
    return total % 2**64
