"""Dotted paths from a caller. Looking a name up takes as long as the name is deep, however many paths there are."""

from collections.abc import Iterable, Iterator


def prefixes_of(name: str) -> Iterator[str]:
    """`a.b.c`, `a.b` and `a`."""
    end = len(name)
    while end > 0:
        yield name[:end]
        end = name.rfind(".", 0, end)


class DottedPaths:
    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = frozenset(paths)
        self._above = {prefix for path in self._paths for prefix in prefixes_of(path) if prefix != path}

    def __bool__(self) -> bool:
        return bool(self._paths)

    def holding(self, name: str) -> list[str]:
        """The paths that the name is, or lies under, the longest first."""
        return [prefix for prefix in prefixes_of(name) if prefix in self._paths] if self._paths else []

    def reach_into(self, name: str) -> bool:
        """Whether one of them lies under the name. All lie under the empty one."""
        return name in self._above if name else bool(self._paths)
