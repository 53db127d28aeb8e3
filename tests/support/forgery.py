"""Rewrites a checkpoint's manifest and one index with every digest recomputed, so that only the parsers can object."""

import msgpack
import zstandard

from support.spec_reader import digest, shard_name, unwrap


def wrap(magic, fields, version=1):
    body = version.to_bytes(4, "little") + zstandard.compress(msgpack.packb(fields))
    return magic + digest(body) + body


class Forgery:
    def __init__(self, folder, rank=0):
        self.folder = folder
        self.manifest = unwrap((folder / "manifest").read_bytes(), b"SHRDCKPM")
        self.contents = msgpack.unpackb(self.manifest.pop("contents"))
        self._index_name = self.manifest["indexes"][rank]
        self.index = unwrap((folder / self._index_name).read_bytes(), b"SHRDCKPI")

    def change_shard(self, shard, change):
        """`change` edits the stored chunks in place."""
        stored = (self.folder / shard_name(shard)).read_bytes()
        header, data = stored[: shard["header_size"]], bytearray(stored[shard["header_size"] :])
        change(data)
        shard["digests"], start = b"", 0
        for sizes in shard["compressed"][1]:
            shard["digests"] += digest(data[start : start + sum(sizes)])
            start += sum(sizes)
        (self.folder / shard_name(shard)).write_bytes(header + data)
        self.manifest["files"][shard_name(shard)] = len(stored)

    def write(self, version=1):
        index = wrap(b"SHRDCKPI", self.index)
        name, manifest = digest(index).hex() + ".index", {"contents": msgpack.packb(self.contents), **self.manifest}
        (self.folder / name).write_bytes(index)
        if isinstance(manifest.get("files"), dict) and manifest["files"].pop(self._index_name, None):
            manifest["files"][name] = len(index)
        if isinstance(manifest.get("indexes"), list):
            manifest["indexes"] = [name if each == self._index_name else each for each in manifest["indexes"]]
        (self.folder / "manifest").write_bytes(wrap(b"SHRDCKPM", manifest, version))


class Payload:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe
