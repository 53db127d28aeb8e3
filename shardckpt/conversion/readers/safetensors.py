"""Reads a single safetensors file, without holding it in memory."""

import json
from collections import OrderedDict

from shardckpt.conversion.dtype_names import PAIRED, SAFETENSORS_CODES
from shardckpt.conversion.readers.placeholders import REBUILD_FROM_ZERO
from shardckpt.conversion.regions import Region
from shardckpt.conversion.source import METADATA, Source
from shardckpt.conversion.tensors import FileTensor
from shardckpt.errors import DamagedError, UnsupportedError
from shardckpt.format import limits
from shardckpt.format.envelope import natural, parsing
from shardckpt.format.shard import METADATA_KEY

_HEADER_BYTES = 100_000_000  # the library's own limit
_NAMES = {code: name for name, code in SAFETENSORS_CODES.items()}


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
        metadata = dict(header.pop(METADATA_KEY, None) or {})
        limits.enforce("Its number of tensors", len(header), limits.TENSORS)
        end = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = map(natural, entry["data_offsets"])
            if entry["dtype"] not in _NAMES:
                raise UnsupportedError(f"{name} has the dtype {entry['dtype']}, which is not supported.")
            dtype, shape = _NAMES[entry["dtype"]], entry["shape"]
            if dtype == PAIRED:
                shape = [*shape[:-1], shape[-1] // 2]
            tree[name] = FileTensor(file.part(8 + size + start, stop - start), dtype, shape)
            if start != end or tree[name].nbytes != stop - start:
                raise ValueError(f"the range of {name} does not fit its shape or its neighbours")
            end = stop
        if 8 + size + end < file.length:
            raise ValueError("it goes on after its last tensor")
    if not tree:
        raise DamagedError(f"{file.file} holds no tensors at all ({file.length} bytes). {REBUILD_FROM_ZERO}")
    source = Source("safetensors file", tree)
    if own := {key: str(value) for key, value in metadata.items() if (key, value) != ("format", "pt")}:
        source.details(())[METADATA] = own
    return source


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and head[4:8] == bytes(4)
