"""A committed checkpoint, open for reading: its tree, and where each box of each tensor is."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from shardckpt.checkpoint.older import OlderCopies, unrecorded_part
from shardckpt.errors import DamagedError, MismatchError
from shardckpt.format import envelope, limits, names
from shardckpt.format.boxes import Box, checked_shape, intersect, parse_boxes, tiles, whole
from shardckpt.format.copies import Copies, parse_copies
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.envelope import natural, parsing, typed
from shardckpt.format.index import Index, Piece, ShardRecord, index_name
from shardckpt.format.manifest import Layout, Manifest, Role, TensorRecord, parse_dtype, parse_roles, parse_tensors
from shardckpt.format.values import Path, Tree, decode
from shardckpt.host.fan_out import fan_out
from shardckpt.host.workspace import Workspace
from shardckpt.shards.locator import InFolder, ShardLocator
from shardckpt.shards.reading.reader import size_problem
from shardckpt.shards.reading.stored import StoredTensor
from shardckpt.storage.location import Location


class IncompleteFileError(DamagedError):
    """A file is missing or has the wrong size. On a network mount, another machine may already see it whole."""


def read_metadata(file: Location, size: int, spare: int = 0) -> bytes:
    """With `spare` bytes more, a file that is too long shows."""
    limits.enforce(f"The size of {file} in bytes", size, limits.METADATA_STORED_BYTES)
    return file.read(size + spare)


class _Contents(NamedTuple):
    tree: Tree
    roles: dict[Path, Role]
    tensors: list[StoredTensor]
    copies: dict[Path, Copies] | None  # None in a checkpoint of 1.0 or 1.1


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
        self._own_values: dict[int, dict[Path, Tree]] = {}
        self._writers: dict[tuple[int, Box], tuple[Layout, list[int]]] = {}  # by its id, which it keeps taken

    @cached_property
    def _contents(self) -> "_Contents":
        with parsing(self.folder / names.MANIFEST):
            contents = typed(envelope.unpack(self.manifest.contents), dict)
            records = parse_tensors(contents, self.ranks)
            tensors = [StoredTensor(self, number, record) for number, record in enumerate(records)]

            def tensor_at(number: int) -> StoredTensor:
                return tensors[natural(number)]

            tree, roles = decode(contents["tree"], tensor_at), parse_roles(contents["roles"], tensor_at)
            copies = parse_copies(contents["copies"], self.ranks) if "copies" in contents else None
            return _Contents(tree, roles, tensors, copies)

    @property
    def tree(self) -> Tree:
        """What the ranks share. A reader wants a `View` of it."""
        return self._contents.tree

    @property
    def roles(self) -> dict[Path, Role]:
        return self._contents.roles

    @property
    def tensors(self) -> list[StoredTensor]:
        return self._contents.tensors

    @cached_property
    def copies(self) -> dict[Path, Copies]:
        """Where the ranks did not all have the same."""
        if self._contents.copies is not None:
            return self._contents.copies
        with parsing(self.folder / names.MANIFEST):
            return self._older.copies()

    @cached_property
    def _older(self) -> OlderCopies:
        return OlderCopies(self.manifest, self.tree, self.roles, self.stored_own_values)

    @cached_property
    def has_only_whole_tensors(self) -> bool:
        return not any(tensor.sharded for tensor in self.tensors)

    def forget_contents(self) -> None:
        """Its tensors refer back to it, so only a garbage collection would free them."""
        for derived in ("_contents", "_older"):
            vars(self).pop(derived, None)
        self._own_values.clear()

    def index_bytes(self, rank: int) -> bytes:
        file = self.locator.locate(self.manifest.indexes[rank])
        size = self.manifest.files[file.name]
        with suppress(FileNotFoundError, IsADirectoryError):
            if index_name(data := read_metadata(file, size, spare=1)) == file.name:
                return data
        self.require([file.name])  # which also makes a network mount look again
        try:
            data = read_metadata(file, size)
        except FileNotFoundError:
            raise DamagedError(f"{file} is missing.") from None
        if index_name(data) != file.name:
            raise DamagedError(f"{file} is corrupt: it does not match its digest.")
        return data

    def read_indexes(self, wanted: Iterable[tuple[StoredTensor, Box]]) -> None:
        """Side by side, those that list these boxes. `pieces` would read one after another."""
        if self.ranks > len(self._indexes) + 1:
            ranks = {rank for tensor, box in wanted if 0 not in box.size for rank in self._writers_for(tensor, box)}
            fan_out(self.folder, self.index, sorted(ranks - self._indexes.keys()))

    def index(self, rank: int) -> Index:
        if rank not in self._indexes:
            file = self.folder / self.manifest.indexes[rank]
            index = Index.parse(self.index_bytes(rank), file)
            for shard in index.shards:
                if self.manifest.files.get(shard.name) != shard.size:
                    raise DamagedError(f"{file} is malformed: the manifest does not list its shard {shard.name}.")
            self._indexes.setdefault(rank, index)  # another thread may have read it too
        return self._indexes[rank]

    def shards(self, ranks: Iterable[int]) -> list[ShardRecord]:
        return [shard for index in fan_out(self.folder, self.index, ranks) for shard in index.shards]

    def require(self, files: Iterable[str]) -> None:
        """Raises unless these files are there at their full size."""

        def require_one(name: str) -> None:
            file, size = self.locator.locate(name), self.manifest.files[name]
            if size_problem(file, file.stat(), size) and (problem := size_problem(file, file.stat_afresh(), size)):
                raise IncompleteFileError(problem)

        fan_out(self.folder, require_one, files)

    def own_values(self, rank: int) -> dict[Path, Tree]:
        """What that rank stored for itself, by the paths of `copies`."""
        if rank not in self._own_values:
            is_older = self._contents.copies is None
            self._own_values[rank] = self._older.own_values(rank) if is_older else self.stored_own_values(rank)
        return self._own_values[rank]

    def stored_own_values(self, rank: int) -> dict[Path, Tree]:
        """They need only that rank's index."""
        index = self.index(rank)
        with parsing(self.folder / self.manifest.indexes[rank]):
            tensors = [self._own_tensor(rank, -1 - at, *fields) for at, fields in enumerate(index.own_tensors)]
            values = typed(decode(index.own_values, lambda number: tensors[natural(-1 - number)]), dict)
            return {typed(path, tuple): value for path, value in values.items()}

    def _own_tensor(
        self, rank: int, number: int, dtype: Any, shape: Any, device: Any, boxes: Any = None
    ) -> StoredTensor:
        outer = whole(checked_shape(shape))
        held = unrecorded_part(self.index(rank), number, outer) if boxes is None else parse_boxes(boxes)
        is_split = held is not None
        if held is None:
            held = (outer,) if outer.volume else ()
        if any(len(box.size) != len(outer.size) or intersect(box, outer) != box for box in held):
            raise ValueError("a box does not lie in its tensor")
        layout = Layout(outer.size, tuple((rank, box) for box in held))
        return StoredTensor(self, number, TensorRecord(parse_dtype(dtype), layout, typed(device, str), is_split))

    def generators(self, rank: int) -> dict[str, Any] | None:
        index = self.index(rank)
        with parsing(self.folder / self.manifest.indexes[rank]):
            return None if index.generators is None else typed(decode(index.generators, ().__getitem__), dict)

    def pieces(self, tensor: StoredTensor, box: Box) -> list[tuple[Piece, Box]]:
        """The pieces that hold `box`, each with its part of it. Only the indexes that list one are read."""
        if 0 in box.size:
            return []
        itemsize = ITEMSIZE[tensor.dtype]
        found = []
        for rank in self._writers_for(tensor, box):
            for piece in (self._indexes.get(rank) or self.index(rank)).pieces.get(tensor.number, ()):
                sound = len(piece.box.size) == len(piece.box.offset) == len(box.size)
                if not sound or piece.length != piece.box.volume * itemsize or piece.start % itemsize:
                    raise DamagedError(f"{self.folder} is malformed: a piece does not fit tensor {tensor.number}.")
                if region := box if piece.box == box else intersect(piece.box, box):
                    found.append((piece, region))
        if not tiles([region for _, region in found], box):
            raise DamagedError(f"{self.folder} is malformed: its pieces do not cover tensor {tensor.number} exactly.")
        return found

    def _writers_for(self, tensor: StoredTensor, box: Box) -> list[int]:
        key = (id(tensor.layout), box)
        if key not in self._writers:
            self._writers[key] = tensor.layout, self._writers_of(tensor, box)
        return self._writers[key][1]

    def _writers_of(self, tensor: StoredTensor, box: Box) -> list[int]:
        overlaps = [(rank, overlap) for rank, part in tensor.layout.boxes if (overlap := intersect(part, box))]
        if sum(overlap.volume for _, overlap in overlaps) < box.volume:
            raise MismatchError(
                f"{self.folder} has only one rank's part of a tensor of shape {tensor.shape}, since the ranks differed "
                "in what surrounds it. It loads where it is split as it was saved."
            )
        return sorted({rank for rank, _ in overlaps})
