"""Turns a pickle's graph into a tree. Known types of data are rebuilt; any other object stays a description."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch

from shardckpt.conversion.dtype_names import STORAGE_DTYPES
from shardckpt.conversion.readers.pickle_graph import Call, Global, Persistent
from shardckpt.conversion.tensors import FileTensor, InMemory
from shardckpt.format import limits
from shardckpt.format.envelope import typed
from shardckpt.format.manifest import parse_dtype
from shardckpt.format.values import SCALARS, Tagged, Tree, check_depth
from shardckpt.state.values import leaves

# Every reference counts anew, since that is how they are stored. A small file must not stand for a huge tree.
MOST_VALUES = 20_000_000
_FREE_VALUES, _FREE_BYTES = 200_000, 64 << 20
_GROWTH = 32  # values or bytes for each byte of the pickle, beyond the free ones
_PATHS = {
    **dict.fromkeys(("pathlib.PosixPath", "pathlib.PurePosixPath"), PurePosixPath),
    **dict.fromkeys(("pathlib.WindowsPath", "pathlib.PureWindowsPath"), PureWindowsPath),
}
_ALL_STORAGES = {**STORAGE_DTYPES, "QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "Untyped": "uint8"}
_MAPPINGS = {"builtins.dict": dict, "collections.OrderedDict": OrderedDict, "collections.Counter": Counter}
_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (dict, list, set, int, float)}
# Only with arguments of these types, since bytes(10**12) would allocate whatever a file asks for.
_BUILTINS: dict[tuple[str, tuple[type, ...]], type] = {
    ("builtins.bytes", ()): bytes,
    ("builtins.bytes", (bytes,)): bytes,
    ("builtins.bytearray", ()): bytearray,
    ("builtins.bytearray", (bytes,)): bytearray,
    ("builtins.complex", (float, float)): complex,
    ("builtins.range", (int, int, int)): range,
    ("builtins.xrange", (int, int, int)): range,
}
_BACK_REFERENCE = "<a reference to an enclosing object>"


def described(type_name: str, args: Any = None, state: Any = None, items: Any = ()) -> Tagged:
    return Tagged("object", {"type_name": type_name, "args": args, "state": state, "items": list(items)})


def fields_of(node: Any) -> Any:
    """The attributes of a described object."""
    return node.value["state"] if isinstance(node, Tagged) and node.kind == "object" else node


def storage_dtype(storage_type: Any) -> str:
    name = typed(storage_type, Global).name.rpartition(".")[2].removesuffix("Storage")
    return parse_dtype(_ALL_STORAGES.get(name, name))


class Unpickling:
    def __init__(self, storage_of: Callable[[tuple[Any, ...]], FileTensor], pickle_bytes: int = 0) -> None:
        self._storage_of = storage_of
        self._done: dict[int, tuple[Any, int, int, Any]] = {}
        self._open: set[int] = set()
        self._views: dict[Any, FileTensor] = {}
        self._values = self._bytes = 0
        self._most_values = min(MOST_VALUES, _FREE_VALUES + _GROWTH * pickle_bytes)
        self._most_bytes = _FREE_BYTES + _GROWTH * pickle_bytes
        self.named_keys: dict[str, Any] = {}
        self.module_versions: dict[int, Any] = {}  # by the id of a state dict

    def tree(self, node: Any) -> Any:
        kind = type(node)
        if kind in SCALARS or kind is bytearray:
            self._count(1, len(node) if kind in (str, bytes, bytearray) else 0)
            return node
        if id(node) in self._open:
            return described(_BACK_REFERENCE)
        if id(node) in self._done:
            value, values, size, _ = self._done[id(node)]
            self._count(values, size)
            return value
        check_depth(len(self._open) // 2, ())
        self._open.add(id(node))
        values, size = self._values, self._bytes
        value = self._build(node)
        self._open.remove(id(node))
        if type(value) is Tagged and value.kind in ("ndarray", "npscalar"):  # its long recipe is gone
            self._values = values
        self._count(1, 0)
        self._done[id(node)] = value, self._values - values, self._bytes - size, node
        return value

    def _count(self, values: int, size: int) -> None:
        self._values += values
        self._bytes += size
        if self._values > self._most_values or self._bytes > self._most_bytes:
            counted = "with each reference counted anew"
            limits.enforce(f"Its number of values, {counted},", self._values, self._most_values)
            limits.enforce(f"The size of its text and bytes, {counted},", self._bytes, self._most_bytes)

    def _build(self, node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(map(self.tree, node))
        if type(node) is Persistent:
            return self._storage_of(typed(node.id, tuple))
        if type(node) is Global:
            name = node.name.removeprefix("torch.")
            is_dtype = name != node.name and isinstance(vars(torch).get(name), torch.dtype)
            return Tagged("dtype", name) if is_dtype else described(node.name)
        return self._call(typed(node, Call))

    def _call(self, node: Call) -> Any:
        function, args = _function_and_arguments(node)
        name = function.name.replace("numpy._core.", "numpy.core.").replace("pathlib._local.", "pathlib.")
        if name == "torch._tensor._rebuild_from_type_v2" and _is_global(args[1], "torch.Tensor"):
            return self.tree(Call(args[0], args[2]))
        args, state = tuple(map(self.tree, args)), self.tree(node.state)
        items, pairs = list(map(self.tree, node.items)), list(map(self.tree, node.pairs))
        entries = list(zip(pairs[::2], pairs[1::2], strict=True))
        if name in _MAPPINGS or (name == "collections.defaultdict" and _factory(args) is not NotImplemented):
            return self._mapping(name, args, state, entries)
        if name in ("builtins.set", "builtins.frozenset", "collections.deque"):
            return self._collection(name, args, items)
        if name.startswith("torch._utils._rebuild_"):
            value = self._tensor(name.removeprefix("torch._utils._rebuild_"), args)
        elif name.startswith("numpy."):
            value = _numpy_value(name, args, state)
        else:
            value = _plain_value(name, args)
        return described(function.name, args, state, items + entries) if value is None else value

    def _collection(self, name: str, args: tuple[Tree, ...], added: list[Tree]) -> Tree:
        """Its members may be an argument of the call, or have been added afterwards."""
        if name == "collections.deque":
            given = args[0] if args and type(args[0]) is list else []
            return deque([*given, *added], *args[1:])
        given = typed(args[0], list) if args else []
        members = map(self._key, [*given, *added])
        return set(members) if name == "builtins.set" else frozenset(members)

    def _mapping(self, name: str, args: Any, state: Any, entries: list[Any]) -> Any:
        mapping = _MAPPINGS[name]() if name in _MAPPINGS else defaultdict(_factory(args))
        if name in _MAPPINGS and args:
            entries = [*(args[0].items() if isinstance(args[0], dict) else typed(args[0], list)), *entries]
        for key, value in entries:
            mapping[self._key(key)] = value
        if isinstance(state, dict) and isinstance(state.get("_metadata"), dict):
            self.module_versions[id(mapping)] = dict(state["_metadata"])
        return mapping

    def _key(self, value: Any) -> Any:
        """Tensors and described objects cannot be keys, so they get a name instead."""
        if _is_plain(value):
            return value
        is_object = isinstance(value, Tagged) and value.kind == "object"
        name = f"<{value.value['type_name'] if is_object else 'key'} {len(self.named_keys)}>"
        self.named_keys[name] = value
        return name

    def _tensor(self, how: str, args: tuple[Any, ...]) -> Any:
        if how in ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor"):
            return args[0]
        if how == "sparse_tensor":
            layout, data = args[0].value["args"][0].removeprefix("torch."), args[1]
            count = 2 if layout == "sparse_coo" else 3
            return Tagged("sparse", (layout, plain_shape(data[count]), list(data[:count]), (*data, None)[count + 1]))
        if how not in ("tensor", "tensor_v2", "tensor_v3", "qtensor") or not isinstance(args[0], FileTensor):
            return None
        storage, offset, shape, strides = args[:4]
        dtype = parse_dtype(args[6].value) if how == "tensor_v3" else storage.dtype
        flags = args[-1] if len(args) > (7 if how == "tensor_v3" else 6) and how != "qtensor" else None
        view = FileTensor(storage.region, dtype, plain_shape(shape), storage.offset + typed(offset, int), strides)
        view.conjugate, view.negate = (bool(flags and flags.get(flag)) for flag in ("conj", "neg"))
        identity = (view.region, dtype, view.shape, view.offset, view.strides, view.conjugate, view.negate)
        view = self._views.setdefault(identity, view) if view.nbytes else view
        return Tagged("quantized", (view, *args[4][1:], None)[:4]) if how == "qtensor" else view


def _function_and_arguments(call: Call) -> tuple[Global, tuple[Any, ...]]:
    function, args = call.function, typed(call.args, tuple)
    if type(function) is not Global:
        return Global("<the result of another call>"), (function, *args)
    if function.name in ("copyreg._reconstructor", "copy_reg._reconstructor") and type(args[0]) is Global:
        # Protocols 0 and 1 build an object from its class, its base and the base's value.
        return args[0], () if args[2] is None else args[2:]
    return function, args


def _is_global(node: Any, name: str) -> bool:
    return type(node) is Global and node.name == name


def plain_shape(shape: Any) -> tuple[int, ...]:
    return typed(shape.value if isinstance(shape, Tagged) else shape, tuple)


def _factory(args: tuple[Any, ...]) -> Any:
    """A defaultdict's. NotImplemented where the codec has no name for it."""
    if not args or args[0] is None:
        return None
    is_class = isinstance(args[0], Tagged) and args[0].kind == "object" and args[0].value["args"] is None
    if not is_class:
        return NotImplemented
    return _FACTORIES.get(args[0].value["type_name"].replace(".long", ".int"), NotImplemented)


def _is_plain(key: Any) -> bool:
    if isinstance(key, Tagged):
        return _is_plain(key.value)
    return all(map(_is_plain, key)) if isinstance(key, tuple | frozenset) else type(key) in (*SCALARS, complex, range)


def _plain_value(name: str, args: tuple[Any, ...]) -> Tree:
    """None where the call is not one that builds a known kind of data."""
    kinds = tuple(map(type, args))
    if name == "_codecs.encode" and kinds == (str, str) and args[1] in ("latin1", "latin-1"):
        return args[0].encode("latin-1")
    if (name, kinds) in _BUILTINS:
        return _BUILTINS[name, kinds](*args)
    if name == "torch.Size" and kinds in ((tuple,), (list,)):
        return Tagged("size", tuple(args[0]))
    if name == "torch.device" and kinds in ((str,), (str, int)):
        return Tagged("device", ":".join(map(str, args)))
    if name in _PATHS and set(kinds) <= {str}:
        return Tagged("path", _PATHS[name](*args).as_posix())
    return None


def _numpy_value(name: str, args: tuple[Any, ...], state: Tree) -> Tagged | None:
    if name == "numpy.core.multiarray.scalar":
        return _numpy(args[0], None, args[1], False)
    if name == "numpy.core.multiarray._reconstruct" and args[0] == described("numpy.ndarray"):
        return _numpy(state[-3], state[-4], state[-1], state[-2])
    if name == "numpy.core.numeric._frombuffer" and len(args) == 4:
        return _numpy(args[1], args[2], args[0], args[3] == "F")
    return None


def _numpy(dtype: Any, shape: Any, data: Any, fortran: bool) -> Tagged | None:
    code, state = dtype.value["args"][0], fields_of(dtype)
    if code[0] not in "biufcSU" or not isinstance(data, bytes | bytearray | str):
        return None
    data = data.encode("latin-1") if isinstance(data, str) else bytes(data)  # Python 2 had one type for both
    name = leaves.numpy_dtype(state[1] + code).str
    if shape is None:
        return Tagged("npscalar", (name, data if int(code[1:]) else b""))
    data = np.frombuffer(data, name).reshape(shape, order="F" if fortran else "C").tobytes()
    if len(data) <= leaves.INLINE_ARRAY_BYTES:
        return Tagged("ndarray", (name, shape, data))
    return Tagged("ndarray", (name, shape, InMemory(torch.frombuffer(bytearray(data), dtype=torch.uint8))))
