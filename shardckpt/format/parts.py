"""The note that says which shards of a checkpoint one machine's folder is meant to have."""

from typing import NamedTuple

from shardckpt.format import envelope
from shardckpt.format.envelope import typed


class Part(NamedTuple):
    shards: tuple[str, ...]
    machines: tuple[str, ...]  # the host names of all that have a part, in the order of the parts

    def to_bytes(self) -> bytes:
        return envelope.seal(envelope.PART_MAGIC, self._asdict())

    @classmethod
    def parse(cls, data: bytes, file: object) -> "Part":
        fields = envelope.unseal(envelope.PART_MAGIC, data, file)
        with envelope.parsing(file):
            return cls(*(tuple(typed(name, str) for name in typed(fields[key], tuple)) for key in cls._fields))
