"""Writes a single safetensors file, a slab at a time."""

from functools import partial

from shardckpt.api.session import current_session
from shardckpt.conversion.dtype_names import PAIRED, SAFETENSORS_CODES
from shardckpt.conversion.writers.output import Append, Output
from shardckpt.errors import UnsupportedError
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.shard import METADATA_KEY, HeaderStyle, header_bytes
from shardckpt.format.values import TensorLeaf
from shardckpt.host.tensors import bytes_of
from shardckpt.host.workers import Progress
from shardckpt.shards.lazy import in_slabs

_LIBRARY_STYLE = HeaderStyle(SAFETENSORS_CODES, 8, (",", ":"))


def write_safetensors(
    tensors: dict[str, TensorLeaf], metadata: dict[str, str], append: Append, progress: Progress
) -> None:
    ordered = sorted(tensors.items(), key=lambda item: -ITEMSIZE[item[1].dtype])
    for name, tensor in ordered:
        if (
            tensor.dtype not in SAFETENSORS_CODES
            or name == METADATA_KEY
            or (tensor.dtype, tensor.shape) == (PAIRED, ())
        ):
            raise UnsupportedError(f"safetensors cannot hold {name} ({tensor.dtype}). Convert to .pt, or use --only.")
    entries = [(name, tensor.dtype, _shape_in_file(tensor), tensor.nbytes) for name, tensor in ordered]
    append(header_bytes(entries, {"format": "pt", **metadata}, _LIBRARY_STYLE))
    for slab in in_slabs((tensor for _, tensor in ordered), current_session().workspace.slots):
        append(bytes_of(slab.out))
        progress.advance(slab.out.nbytes)


def _shape_in_file(tensor: TensorLeaf) -> tuple[int, ...]:
    return (*tensor.shape[:-1], 2 * tensor.shape[-1]) if tensor.dtype == PAIRED else tensor.shape


def safetensors_file(tensors: dict[str, TensorLeaf], metadata: object = None) -> Output:
    """`metadata` is what the source's own header held."""
    texts = {str(key): str(value) for key, value in metadata.items()} if isinstance(metadata, dict) else {}
    return Output(sum(tensor.nbytes for tensor in tensors.values()), partial(write_safetensors, tensors, texts))
