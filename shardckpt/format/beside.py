"""The table of the files that a framework keeps beside a checkpoint, such as a tokenizer's."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from shardckpt.format import envelope, limits
from shardckpt.format.envelope import natural, typed

Beside = Mapping[str, tuple[int, bytes]]  # each file's size and digest, by its path with forward slashes


def parse_beside(data: object) -> Beside:
    table = typed(data, dict)
    limits.enforce("Its number of files beside it", len(table), limits.FILES_BESIDE)
    if not all(stays_inside(typed(name, str)) for name in table):
        raise ValueError("a file beside it lies in another folder")
    return {name: (natural(size), typed(digest, bytes)) for name, (size, digest) in table.items()}


def stays_inside(name: str) -> bool:
    """Whether the path can lead only downwards, on any system."""
    parts = name.replace("\\", "/").split("/")
    return "\0" not in name and name[1:2] != ":" and {"", ".", ".."}.isdisjoint(parts)


class Amendment(NamedTuple):
    beside: Beside
    exported: Collection[str] = ()  # those of the files that only repeat the checkpoint's weights

    def to_bytes(self) -> bytes:
        fields = {"beside": dict(self.beside), "exported": sorted(self.exported)}
        return envelope.seal(envelope.AMENDMENT_MAGIC, fields)

    @classmethod
    def parse(cls, data: bytes, file: object) -> "Amendment":
        fields = envelope.unseal(envelope.AMENDMENT_MAGIC, data, file)
        with envelope.parsing(file):
            beside = parse_beside(fields["beside"])
            return cls(beside, beside.keys() & set(typed(fields.get("exported", ()), tuple)))

    def without_the_export(self) -> Beside:
        return {name: each for name, each in self.beside.items() if name not in self.exported}
