"""How names, sizes and lists appear in messages."""

import logging
from collections.abc import Iterable, Sequence

log = logging.getLogger("shardckpt")


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def dotted(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def shown(path: Sequence[object]) -> str:
    return printable(dotted(path)[:300]) if path else "the top level"


def byte_size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def some_of(items: Iterable[object], most: int = 8) -> str:
    names = [printable(str(item)) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
