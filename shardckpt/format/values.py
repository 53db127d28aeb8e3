"""The closed, tagged codec for a checkpoint's tree."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import Any

from shardckpt.errors import UnsupportedError
from shardckpt.format import limits
from shardckpt.format.boxes import Shape
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.envelope import typed
from shardckpt.text import shown

Path = tuple[Any, ...]  # the keys that lead to a node
Tree = Any  # containers and plain values that the codec takes, with TensorLeaf and Tagged leaves
NumberOf = Callable[[Any, Path], int]  # a tensor's number in the checkpoint


class TensorLeaf:
    """A tensor in a tree, wherever its bytes are."""

    __slots__ = ("dtype", "shape")
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEMSIZE[self.dtype]


@dataclass(frozen=True)
class Tagged:
    """A value of a type that a higher layer rebuilds, such as a sparse tensor or a NumPy array."""

    kind: str
    value: Any


PER_RANK = Tagged("per-rank", None)  # in the place of a value that no rank shares
OMITTED = "omitted"
PACKED = "packed"
KINDS = frozenset(
    ("per-rank", OMITTED, "dtype", "device", "size", "ndarray", "npscalar", "path", "namespace")
    + ("sparse", "quantized", "subclass", "object", PACKED)
)
MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "odict", Counter: "counter"}
SEQUENCES: dict[type, str] = {list: "list", tuple: "tuple", set: "set", frozenset: "frozenset"}
_FACTORIES: dict[str | None, Any] = {None: None, **{kind.__name__: kind for kind in (dict, list, set, int, float)}}
_BY_TAG = {tag: kind for kind, tag in (MAPPINGS | SEQUENCES).items()}
SCALARS = frozenset((type(None), bool, float, bytes, str, int))
_FEW = 16  # entries, up to which it does not pay to ask whether a mapping is all scalars


def encode(value: Any, number_of: NumberOf, path: Path = (), depth: int = 0) -> Any:
    """Turns a tree into what msgpack can hold. `number_of` gives each tensor its number."""
    kind = type(value)
    if kind in SCALARS:
        if kind is int and not -(1 << 63) <= value < 1 << 64:
            return ("int", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
        if kind is str and not value.isascii() and any("\ud800" <= char <= "\udfff" for char in value):
            raise UnsupportedError(f"Cannot save {shown(path)}: the text is not valid Unicode. Save it as bytes.")
        return value
    if isinstance(value, TensorLeaf):
        return ("tensor", number_of(value, path))
    if depth >= limits.NESTING:  # asked here, to save a call for each container
        raise _too_deep(path)
    if kind in MAPPINGS:
        return _encode_mapping(value, number_of, path, depth + 1, MAPPINGS[kind])
    if kind is list or kind is tuple:
        if _stand_for_themselves(value):
            return (SEQUENCES[kind], *value)
        return (SEQUENCES[kind], *_encode_items(value, number_of, path, depth + 1))
    return _encode_other(value, number_of, path, depth + 1)


def _encode_mapping(mapping: dict[Any, Any], number_of: NumberOf, path: Path, depth: int, tag: str) -> Sequence[Any]:
    """The tag, and then keys and values in turn."""
    if len(mapping) > _FEW and _stand_for_themselves(mapping.values()) and _stand_for_themselves(mapping):
        return (tag, *chain.from_iterable(mapping.items()))
    items: list[Any] = [tag]
    for key, item in mapping.items():
        # A name with a tensor is the usual entry, and is worth two calls less.
        items.append(key if type(key) is str and key.isascii() else encode(key, _no_tensor_keys, path, depth))
        if isinstance(item, TensorLeaf):
            items.append(("tensor", number_of(item, path + (key,))))
        else:
            items.append(encode(item, number_of, path + (key,), depth))
    return items


def _encode_items(sequence: Iterable[Any], number_of: NumberOf, path: Path, depth: int) -> list[Any]:
    items = []
    for at, item in enumerate(sequence):
        items.append(item if type(item) is str and item.isascii() else encode(item, number_of, path + (at,), depth))
    return items


def _encode_other(value: Any, number_of: NumberOf, path: Path, depth: int) -> tuple[Any, ...]:
    kind = type(value)
    if kind is Tagged:
        return (value.kind, encode(value.value, number_of, path, depth))
    if kind is deque:
        items = value if _stand_for_themselves(value) else _encode_items(value, number_of, path, depth)
        return ("deque", value.maxlen, *items)
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        tag, *entries = _encode_mapping(value, number_of, path, depth, "defaultdict")
        return (tag, getattr(value.default_factory, "__name__", None), *entries)
    if kind is set or kind is frozenset:
        # Sorted, so that equal sets encode alike in every process.
        return (SEQUENCES[kind], *sorted((encode(item, _no_tensor_keys, path, depth) for item in value), key=repr))
    if kind is complex:
        return ("complex", value.real, value.imag)
    if kind is bytearray:
        return ("bytearray", bytes(value))
    if kind is range:
        return ("range", *(encode(bound, number_of) for bound in (value.start, value.stop, value.step)))
    raise UnsupportedError(
        f"Cannot save {shown(path)}: {kind.__module__}.{kind.__qualname__} is not a supported type. "
        "Turn it into plain values, or give it state_dict() and load_state_dict()."
    )


def _stand_for_themselves(items: Any) -> bool:
    """A quick way through long lists of numbers or names."""
    if not SCALARS.issuperset(map(type, items)):
        return False
    kinds = set(map(type, items))
    if kinds == {str}:
        return all(map(str.isascii, items))
    if int in kinds and kinds <= {int, bool}:
        return -(1 << 63) <= min(items) and max(items) < 1 << 64
    return kinds <= {type(None), bool, float, bytes}


def check_depth(depth: int, path: Path) -> None:
    if depth >= limits.NESTING:
        raise _too_deep(path)


def _too_deep(path: Path) -> UnsupportedError:
    return UnsupportedError(f"{shown(path[:8])} is nested more than {limits.NESTING} deep, or contains itself.")


def _no_tensor_keys(_: Any, path: Path) -> int:
    raise UnsupportedError(f"Cannot save {shown(path)}: a tensor is used as a key or in a set. Use a name instead.")


def decode(data: Any, tensor_at: Callable[[int], Any], depth: int = 0) -> Any:
    """The inverse of `encode`. Malformed data raises what `envelope.parsing` reports as damage."""
    if type(data) in SCALARS:
        return data
    tag = typed(data, tuple)[0]
    if tag == "tensor":
        return tensor_at(typed(data[1], int))
    if tag == "int":
        return int.from_bytes(typed(data[1], bytes), "little", signed=True)
    check_depth(depth, ())
    items = data[1:]
    if not SCALARS.issuperset(map(type, items)):
        items = [item if type(item) in SCALARS else decode(item, tensor_at, depth + 1) for item in items]
    kind = _BY_TAG.get(tag)
    if kind in MAPPINGS:
        return kind(_pairs(items))
    if kind:
        return kind(items)
    if tag == "defaultdict":
        return defaultdict(_FACTORIES[items[0]], _pairs(items[1:]))
    if tag == "deque":
        return deque(items[1:], items[0])
    if tag == "complex":
        return complex(typed(items[0], float), typed(items[1], float))
    if tag == "bytearray":
        return bytearray(typed(items[0], bytes))
    if tag == "range":
        return range(*items)
    if tag in KINDS:
        return Tagged(tag, items[0])
    raise ValueError(f"unknown tag {tag!r}")


def _pairs(items: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))
