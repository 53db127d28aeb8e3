"""Tells which of the values that DCP would pickle the codec can hold, and give back exactly."""

from typing import Any

import numpy as np
import torch

from shardckpt.errors import UnsupportedError
from shardckpt.format.envelope import pack
from shardckpt.format.trees import CONTAINERS, children, rebuilt
from shardckpt.format.values import SCALARS, Path, Tagged, Tree, check_depth, encode
from shardckpt.state.tensors.kinds import TensorKinds
from shardckpt.state.values import leaves

_MANIFEST_BYTES = 16 << 20  # for the large values of all ranks together, which every rank will have to read
_SMALL_BYTES = 256
_LEAVES = frozenset((*SCALARS, complex, bytearray, range))

_WITHOUT_FRAMEWORKS = TensorKinds(())  # DCP's planner has already taken each tensor out of its wrapper
is_dense, held_whole = _WITHOUT_FRAMEWORKS.is_dense, _WITHOUT_FRAMEWORKS.hold


class PlainValues:
    """One rank's values in one save."""

    def __init__(self, ranks: int) -> None:
        self._room = _MANIFEST_BYTES // ranks

    def tree_of(self, value: Any) -> Tree:
        """Raises UnsupportedError where the value is not plain, or too large for the manifest."""
        tree = _plain(value, ())
        size = len(pack(encode(tree, lambda *_: 0)))
        if size > _SMALL_BYTES:
            if size > self._room:
                raise UnsupportedError("The manifest has no room for it.")
            self._room -= size
        return tree


def _plain(value: Any, path: Path) -> Tree:
    kind = type(value)
    if kind in _LEAVES:
        return value
    check_depth(len(path) * 2, path)  # which leaves room for the levels above it
    if kind in CONTAINERS and not getattr(value, "__dict__", None):
        return rebuilt(value, [(_key(key), _plain(item, (*path, key))) for key, item in children(value)])
    if kind is set or kind is frozenset:
        return kind(map(_key, value))
    if kind is torch.Tensor and value.is_cpu and is_dense(value) and not (value.requires_grad or vars(value)):
        return held_whole(value, path)
    is_exact = not isinstance(value, torch.Tensor | np.memmap | leaves.ForeignObject)
    if is_exact and (special := leaves.tagged(value, path)):
        return Tagged(special.kind, _plain(special.value, (*path, special.kind)))
    raise UnsupportedError(f"A {kind.__name__} is not plain.")


def _key(key: Any) -> Any:
    if type(key) in SCALARS or (type(key) is tuple and all(type(part) in SCALARS for part in key)):
        return key
    raise UnsupportedError(f"A {type(key).__name__} is not a plain key.")
