"""The table of the files that a framework keeps beside a checkpoint, such as a tokenizer's."""

from collections.abc import Mapping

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


def amendment_bytes(table: Beside) -> bytes:
    return envelope.seal(envelope.AMENDMENT_MAGIC, {"beside": dict(table)})


def parse_amendment(data: bytes, file: object) -> Beside:
    fields = envelope.unseal(envelope.AMENDMENT_MAGIC, data, file)
    with envelope.parsing(file):
        return parse_beside(fields["beside"])
