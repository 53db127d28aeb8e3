"""The base of everything that ranks send each other, and its form on the wire."""

from dataclasses import dataclass
from typing import Any

import msgpack
from typing_extensions import dataclass_transform

_KINDS: dict[str, type] = {}


@dataclass_transform(frozen_default=True)
class Message:
    """Each subclass is a frozen dataclass. Its fields hold scalars, tuples, dicts with text keys, and messages."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)
        if _KINDS.setdefault(cls.__name__, cls) is not cls:
            raise TypeError(f"There are two messages named {cls.__name__}.")


def to_wire(value: object) -> bytes:
    return msgpack.packb(value, default=_packed)


def from_wire(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False, ext_hook=_unpacked)


def _packed(message: object) -> msgpack.ExtType:
    if not isinstance(message, Message):
        raise TypeError(f"A message cannot hold a {type(message).__name__}.")
    return msgpack.ExtType(0, to_wire((type(message).__name__, *vars(message).values())))


def _unpacked(_: int, data: bytes) -> Message:
    name, *fields = from_wire(data)
    return _KINDS[name](*fields)
