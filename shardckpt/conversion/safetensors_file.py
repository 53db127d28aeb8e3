"""Reads and writes single safetensors files, without holding them in memory."""

import json
from collections import OrderedDict
from collections.abc import Callable

from shardckpt.conversion.regions import Region
from shardckpt.conversion.source import REBUILD_FROM_ZERO, Source
from shardckpt.conversion.tensors import FileTensor
from shardckpt.errors import DamagedError, UnsupportedError
from shardckpt.format import limits
from shardckpt.format.dtypes import DTYPES, ITEMSIZE
from shardckpt.format.envelope import natural, parsing
from shardckpt.format.shard import METADATA_KEY
from shardckpt.format.values import TensorLeaf
from shardckpt.stream.lazy import in_slabs
from shardckpt.stream.tensors import bytes_of
from shardckpt.stream.workers import Progress

_HEADER_BYTES = 100_000_000  # the library's own limit
_NEWER_CODES = {
    "complex64": "C64",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
}
_CODES = {name: dtype.safetensors for name, dtype in DTYPES.items() if dtype.safetensors} | _NEWER_CODES
_NAMES = {code: name for name, code in _CODES.items()}


def read_safetensors(file: Region) -> Source:
    size = int.from_bytes(file.read(8), "little")
    if 8 + size > file.length:
        raise DamagedError(
            f"{file.file} is cut short: it ends within its safetensors header. Nothing can be recovered."
        )
    tree = OrderedDict()
    with parsing(file.file):
        limits.enforce("The size of its header in bytes", size, _HEADER_BYTES)
        header = json.loads(file.read(size, 8))
        header.pop(METADATA_KEY, None)
        limits.enforce("Its number of tensors", len(header), limits.TENSORS)
        end = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = map(natural, entry["data_offsets"])
            if entry["dtype"] not in _NAMES:
                raise UnsupportedError(f"{name} has the dtype {entry['dtype']}, which is not supported.")
            tree[name] = FileTensor(file.part(8 + size + start, stop - start), _NAMES[entry["dtype"]], entry["shape"])
            if start != end or tree[name].nbytes != stop - start:
                raise ValueError(f"the range of {name} does not fit its shape or its neighbours")
            end = stop
        if 8 + size + end < file.length:
            raise ValueError("it goes on after its last tensor")
    if not tree:
        raise DamagedError(f"{file.file} holds no tensors at all ({file.length} bytes). {REBUILD_FROM_ZERO}")
    return Source("safetensors file", tree)


def write_safetensors(
    tensors: dict[str, TensorLeaf], append: Callable[[bytes | memoryview], None], progress: Progress
) -> None:
    ordered = sorted(tensors.items(), key=lambda item: -ITEMSIZE[item[1].dtype])
    header: dict[str, object] = {METADATA_KEY: {"format": "pt"}}
    start = 0
    for name, tensor in ordered:
        if tensor.dtype not in _CODES or name == METADATA_KEY:
            raise UnsupportedError(f"safetensors cannot hold {name} ({tensor.dtype}). Convert to .pt, or use --only.")
        header[name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (start, start + tensor.nbytes),
        }
        start += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    append(len(text).to_bytes(8, "little") + text)
    for slab in in_slabs(tensor for _, tensor in ordered):
        append(bytes_of(slab.out))
        progress.advance(slab.out.nbytes)
