"""A committed checkpoint, open for reading: its tree, and where each box of each tensor is."""

import threading
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from shardckpt.errors import DamagedError
from shardckpt.format import envelope, limits, names
from shardckpt.format.boxes import Box, checked_shape, intersect, tiles, whole
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.envelope import natural, parsing, typed
from shardckpt.format.index import Index, Piece, ShardRecord, index_name
from shardckpt.format.manifest import Layout, Manifest, Role, TensorRecord, parse_dtype, parse_roles, parse_tensors
from shardckpt.format.values import Path, decode
from shardckpt.host.workspace import Workspace
from shardckpt.shards.locator import InFolder, ShardLocator
from shardckpt.shards.reading.reader import size_problem
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.storage.location import Location


class IncompleteFileError(DamagedError):
    """A file is missing or has the wrong size. On a network mount, another machine may already see it whole."""


def read_metadata(file: Location, size: int) -> bytes:
    limits.enforce(f"The size of {file} in bytes", size, limits.METADATA_STORED_BYTES)
    return file.read(size)


class OpenCheckpoint:
    def __init__(
        self, folder: Location, manifest: Manifest, workspace: Workspace, locator: ShardLocator | None = None
    ) -> None:
        self.locator = locator or InFolder(folder)
        self.workspace = workspace
        self.folder = folder
        self.manifest = manifest
        self.ranks = len(manifest.indexes)
        self._indexes: dict[int, Index] = {}
        self._own: dict[int, list[StoredTensor]] = {}
        self._writers: dict[tuple[int, Box], list[int]] = {}
        self._lock = threading.Lock()

    @cached_property
    def _contents(self) -> tuple[Any, dict[Path, Role], list[StoredTensor]]:
        with parsing(self.folder / names.MANIFEST):
            contents = typed(envelope.unpack(self.manifest.contents), dict)
            records = parse_tensors(contents, self.ranks)
            tensors = [StoredTensor(self, number, record) for number, record in enumerate(records)]

            def tensor_at(number: int) -> StoredTensor:
                return tensors[natural(number)]

            return decode(contents["tree"], tensor_at), parse_roles(contents["roles"], tensor_at), tensors

    @property
    def tree(self) -> Any:
        """With PER_RANK in the place of each value that differs between ranks."""
        return self._contents[0]

    @property
    def roles(self) -> dict[Path, Role]:
        return self._contents[1]

    @property
    def tensors(self) -> list[StoredTensor]:
        return self._contents[2]

    @cached_property
    def has_only_whole_tensors(self) -> bool:
        return not any(tensor.sharded for tensor in self.tensors)

    def forget_contents(self) -> None:
        """Its tensors refer back to it, so only a garbage collection would free them."""
        vars(self).pop("_contents", None)
        self._own.clear()
        self._writers.clear()  # which goes by the ids of their layouts

    def index_bytes(self, rank: int) -> bytes:
        file = self.locator.locate(self.manifest.indexes[rank])
        self.require([file.name])
        try:
            data = read_metadata(file, self.manifest.files[file.name])
        except FileNotFoundError:
            raise DamagedError(f"{file} is missing.") from None
        if index_name(data) != file.name:
            raise DamagedError(f"{file} is corrupt: it does not match its digest.")
        return data

    def index(self, rank: int) -> Index:
        with self._lock:
            if rank not in self._indexes:
                file = self.folder / self.manifest.indexes[rank]
                index = Index.parse(self.index_bytes(rank), file)
                for shard in index.shards:
                    if self.manifest.files.get(shard.name) != shard.size:
                        raise DamagedError(f"{file} is malformed: the manifest does not list its shard {shard.name}.")
                self._indexes[rank] = index
            return self._indexes[rank]

    def shards(self, ranks: Iterable[int]) -> list[ShardRecord]:
        return [shard for rank in ranks for shard in self.index(rank).shards]

    def require(self, files: Iterable[str]) -> None:
        """Raises unless these files are there at their full size."""
        for name in files:
            file, size = self.locator.locate(name), self.manifest.files[name]
            if size_problem(file, file.stat(), size) and (problem := size_problem(file, file.stat_afresh(), size)):
                raise IncompleteFileError(problem)

    def own_tensors(self, rank: int) -> list[StoredTensor]:
        if rank not in self._own:
            tensors = []
            index = self.index(rank)
            with parsing(self.folder / self.manifest.indexes[rank]):
                for position, (dtype, shape, device) in enumerate(index.own_tensors):
                    box = whole(checked_shape(shape))
                    layout = Layout(box.size, ((rank, box),) if box.volume else ())
                    # Up to 1.1.6, a split tensor in an ordinary object was stored so. It loads where it is split alike.
                    is_part = sum(piece.box.volume for piece in index.pieces.get(-1 - position, ())) < box.volume
                    record = TensorRecord(parse_dtype(dtype), layout, typed(device, str), is_part)
                    tensors.append(StoredTensor(self, -1 - position, record))
            self._own[rank] = tensors
        return self._own[rank]

    def own_values(self, rank: int) -> dict[Path, Any]:
        tensors, index = self.own_tensors(rank), self.index(rank)
        with parsing(self.folder / self.manifest.indexes[rank]):
            values = typed(decode(index.own_values, lambda number: tensors[natural(-1 - number)]), dict)
            return {typed(path, tuple): value for path, value in values.items()}

    def generators(self, rank: int) -> dict[str, Any] | None:
        index = self.index(rank)
        with parsing(self.folder / self.manifest.indexes[rank]):
            return None if index.generators is None else typed(decode(index.generators, ().__getitem__), dict)

    def pieces(self, tensor: StoredTensor, box: Box) -> list[tuple[Piece, Box]]:
        """The pieces that hold `box`, each with its part of it. Only the indexes that list one are read."""
        if 0 in box.size:
            return []
        key = (id(tensor.layout), box)
        ranks = self._writers.get(key)
        if ranks is None:
            ranks = self._writers[key] = sorted({rank for rank, part in tensor.layout.boxes if intersect(part, box)})
        itemsize = ITEMSIZE[tensor.dtype]
        found = []
        for rank in ranks:
            for piece in (self._indexes.get(rank) or self.index(rank)).pieces.get(tensor.number, ()):
                sound = len(piece.box.size) == len(piece.box.offset) == len(box.size)
                if not sound or piece.length != piece.box.volume * itemsize or piece.start % itemsize:
                    raise DamagedError(f"{self.folder} is malformed: a piece does not fit tensor {tensor.number}.")
                if region := box if piece.box == box else intersect(piece.box, box):
                    found.append((piece, region))
        if not tiles([region for _, region in found], box):
            raise DamagedError(f"{self.folder} is malformed: its pieces do not cover tensor {tensor.number} exactly.")
        return found
