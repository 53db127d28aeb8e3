"""Writes a folder that torch.distributed.checkpoint's own FileSystemReader reads."""

import io
import pickle
from contextlib import closing
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex

from shardckpt.api.session import current_session
from shardckpt.conversion.source import Source
from shardckpt.conversion.writers.output import Append, Files, Output
from shardckpt.conversion.writers.pt import write_pt
from shardckpt.format.boxes import Box
from shardckpt.format.envelope import parsing
from shardckpt.format.trees import distinct_tensors
from shardckpt.format.values import TensorLeaf
from shardckpt.frameworks.dcp.entries import Entry, OpaqueBytes, OpaqueTensor, entries_of
from shardckpt.frameworks.dcp.metadata import Outline, metadata_of
from shardckpt.host.tensors import bytes_of
from shardckpt.host.workers import Progress
from shardckpt.shards.lazy import in_slabs, read_box

_DATA = "__0_0.distcp"


def dcp_files(source: Source) -> Files:
    with parsing(f"The {source.kind}"):
        folder = _Folder(entries_of(source.tree, source.roles))
    size = sum(tensor.nbytes for tensor in distinct_tensors(source.tree))
    return {_DATA: Output(size, folder.write_data), ".metadata": Output(0, folder.write_metadata)}


class _Folder:
    """The data file is a row of torch.save files: one for each value, and one for each box of a tensor."""

    def __init__(self, entries: dict[str, Entry]) -> None:
        self._entries = entries
        self._size = 0
        self._places: dict[int, dict[Box | None, Any]] = {}  # by the id of a content, so that tied tensors share theirs

    def write_data(self, append: Append, progress: Progress) -> None:
        def counted(data: bytes | memoryview) -> None:
            append(data)
            self._size += len(data)

        def note(content: Any, box: Box | None, start: int) -> None:
            self._places[id(content)][box] = _StorageInfo(_DATA, start, self._size - start)

        contents = {id(entry.content): entry.content for entry in self._entries.values()}
        self._size, self._places = 0, {key: {} for key in contents}
        tensors = [content for content in contents.values() if isinstance(content, TensorLeaf)]
        # In slabs, since each rank that loads reads whole boxes.
        with closing(in_slabs(tensors, current_session().workspace.slots)) as slabs:
            for tensor, box, slab in slabs:
                start = self._size
                torch.save(slab, file := io.BytesIO())
                counted(file.getbuffer())
                note(tensor, box, start)
                progress.advance(slab.nbytes)
        for content in contents.values():
            for part, data in _opaque_parts(content):
                start = self._size
                counted(bytes_of(stored := read_box(data)))
                note(content, part, start)
                progress.advance(stored.nbytes)
            if not isinstance(content, TensorLeaf | OpaqueBytes | OpaqueTensor):
                start = self._size
                write_pt(Source("value", content), counted, progress)
                note(content, None, start)

    def write_metadata(self, append: Append, _: Progress) -> None:
        outline: Outline = {}
        storage = {}
        for name, (_path, content) in self._entries.items():
            places = self._places[id(content)]
            is_tensor = isinstance(content, TensorLeaf | OpaqueTensor)
            outline[name] = (content.dtype, content.shape, list(places)) if is_tensor else None
            storage.update({MetadataIndex(name, box and box.offset): place for box, place in places.items()})
        metadata = metadata_of(outline, {name: entry.path for name, entry in self._entries.items()})
        metadata.storage_data = storage
        append(pickle.dumps(metadata))


def _opaque_parts(content: Any) -> list[tuple[Box | None, TensorLeaf]]:
    if isinstance(content, OpaqueBytes):
        return [(None, content.data)]
    return list(content.boxes.items()) if isinstance(content, OpaqueTensor) else []
