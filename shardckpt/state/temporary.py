"""Changes to the program's own objects that last for one call, wherever Ctrl-C ends it.

A `with` block cannot do that: Ctrl-C can come on entering `__exit__`, or between two of its lines.
"""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar

T = TypeVar("T")


class Changes:
    def __init__(self, undos: list[object]) -> None:
        self._undos = undos

    def set(self, owner: object, name: str, value: object) -> None:
        self._attributes_to_change(owner, name)[name] = value

    def remove(self, owner: object, name: str) -> None:
        self._attributes_to_change(owner, name).pop(name, None)

    def _attributes_to_change(self, owner: object, name: str) -> dict[str, Any]:
        own = vars(owner)
        self._undos.append(partial(own.__setitem__, name, own[name]) if name in own else partial(own.pop, name, None))
        return own


def with_changes_undone(work: Callable[[Changes], T]) -> T:
    undos: list[Any] = [None]
    undoing = map(methodcaller("__call__"), iter(undos.pop, None))  # the last first
    try:
        return work(Changes(undos))
    finally:
        list(undoing)  # one call that runs no Python code, so no signal handler either
