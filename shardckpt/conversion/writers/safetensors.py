"""Writes a single safetensors file, a slab at a time."""

import json
from collections.abc import Callable
from functools import partial

from shardckpt.conversion.dtype_names import SAFETENSORS_CODES
from shardckpt.conversion.writers.output import (
    Output,
)
from shardckpt.errors import UnsupportedError
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.shard import METADATA_KEY
from shardckpt.format.values import TensorLeaf
from shardckpt.stream.lazy import in_slabs
from shardckpt.stream.tensors import bytes_of
from shardckpt.stream.workers import Progress


def write_safetensors(
    tensors: dict[str, TensorLeaf], append: Callable[[bytes | memoryview], None], progress: Progress
) -> None:
    ordered = sorted(tensors.items(), key=lambda item: -ITEMSIZE[item[1].dtype])
    header: dict[str, object] = {METADATA_KEY: {"format": "pt"}}
    start = 0
    for name, tensor in ordered:
        if tensor.dtype not in SAFETENSORS_CODES or name == METADATA_KEY:
            raise UnsupportedError(f"safetensors cannot hold {name} ({tensor.dtype}). Convert to .pt, or use --only.")
        header[name] = {
            "dtype": SAFETENSORS_CODES[tensor.dtype],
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


def safetensors_file(tensors: dict[str, TensorLeaf]) -> Output:
    return Output(sum(tensor.nbytes for tensor in tensors.values()), partial(write_safetensors, tensors))
