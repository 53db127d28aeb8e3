"""Reads what torch.save writes, in the zip and the legacy layout, also where the file is cut short."""

import io
import struct
import zipfile
import zlib
from typing import Any

from shardckpt.conversion.readers.pickle_graph import read_pickle
from shardckpt.conversion.readers.pickle_values import Unpickling, storage_dtype
from shardckpt.conversion.regions import Region, RegionFile
from shardckpt.conversion.source import Source
from shardckpt.conversion.tensors import FileTensor
from shardckpt.errors import DamagedError, UnsupportedError
from shardckpt.format import limits
from shardckpt.format.dtypes import ITEMSIZE
from shardckpt.format.envelope import natural, parsing, typed
from shardckpt.format.manifest import MODULE, Role
from shardckpt.format.trees import CONTAINERS, children
from shardckpt.format.values import Path, check_depth

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
PICKLE_BYTES = 1 << 30
_LOCAL_HEADER = struct.Struct("<4s2xH6xLL4xHH")
_DESCRIPTOR = b"PK\x07\x08"
_HAS_DESCRIPTOR = 8
_SMALL_RECORD_BYTES = 4096


class _Storages:
    """Hands out a file's storages as the pickle names them. Where their bytes lie is filled in afterwards."""

    def __init__(self, file: Region) -> None:
        self._file = file
        self.regions: dict[str, tuple[Region, int]] = {}  # with the element size

    def __call__(self, identity: tuple[Any, ...]) -> Any:
        if identity[0] == "module":  # a legacy file keeps the source text of a model's class
            return Unpickling(self).tree(identity[1])
        _, storage_type, key, _, count, *view = identity
        dtype, key = storage_dtype(storage_type), typed(key, str)
        if key not in self.regions:
            limits.enforce("Its number of storages", len(self.regions), limits.TENSORS)
            self.regions[key] = Region(self._file.file, 0, natural(count) * ITEMSIZE[dtype]), ITEMSIZE[dtype]
        offset, count = view[0][1:] if view and view[0] else (0, count)
        return FileTensor(self.regions[key][0], dtype, (count,), offset)

    def place(self, key: str, start: int, crc: int | None = None) -> Region:
        region = self.regions[key][0]
        vars(region).update(vars(self._file.part(start, region.length, crc)))
        return region


def _source(kind: str, graph: Any, storages: _Storages, pickle_bytes: int) -> Source:
    unpickling = Unpickling(storages, pickle_bytes)
    tree = unpickling.tree(graph)
    roles: dict[Path, Role] = {}

    def visit(node: Any, path: Path) -> None:
        if id(node) in unpickling.module_versions:
            roles[path] = Role(MODULE, {"versions": unpickling.module_versions[id(node)]})
        if type(node) not in CONTAINERS:
            return
        for key, child in children(node):
            check_depth(len(path), path)
            visit(child, (*path, key))

    visit(tree, ())
    return Source(kind, tree, roles)


def read_legacy(file: Region) -> Source:
    stream, storages = RegionFile(file), _Storages(file)
    with parsing(file.file):
        _, _, system, graph, keys = (read_pickle(stream) for _ in range(5))
        _require_little_endian(b"little" if Unpickling(storages).tree(system)["little_endian"] else b"big")
        source, position = _source("legacy torch file", graph, storages, stream.tell()), stream.tell()
        if sorted(typed(key, str) for key in typed(keys, list)) != sorted(storages.regions):
            raise ValueError("its list of storages does not match its tensors")
        for key in keys:
            region = storages.place(key, position + 8)
            count = file.read(8, position)
            if len(count) == 8 and int.from_bytes(count, "little") * storages.regions[key][1] != region.length:
                raise ValueError("a storage has the wrong size")
            position += 8 + region.length
    return source


def read_zip(file: Region) -> Source:
    with parsing(file.file):
        try:
            with zipfile.ZipFile(RegionFile(file)) as archive:
                records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        except (zipfile.BadZipFile, NotImplementedError):
            return _read_without_directory(file)
        if "constants.pkl" in records:
            raise UnsupportedError(
                "It is a TorchScript program. Save torch.jit.load(file).state_dict() and convert that."
            )
        if "data.pkl" not in records:
            if _local_header(file, 0)[0].endswith("/data.pkl"):
                return _read_without_directory(file)
            raise UnsupportedError("It is a zip archive that torch.save did not write. Unpack it first.")
        _require_little_endian(_record_bytes(file, records["byteorder"]) if "byteorder" in records else b"little")
        storages = _Storages(file)
        graph = read_pickle(io.BytesIO(_record_bytes(file, records["data.pkl"])))
        source = _source("torch file", graph, storages, records["data.pkl"].file_size)
        for key in storages.regions:
            info = records[f"data/{key}"]
            # torch can be told to skip the CRCs, and then writes zeros.
            if storages.place(key, _data_start(file, info), info.CRC or None).length != info.file_size:
                raise ValueError("a storage has the wrong size")
        if not records["data.pkl"].CRC:
            source.kind = "torch file without CRCs"
    return source


def _require_little_endian(order: bytes) -> None:
    if order != b"little":
        raise UnsupportedError("It was written on a big-endian machine. Load and save it again with torch.")


def _local_header(file: Region, position: int) -> tuple[str, int, int]:
    """A record's name, flags, and where its data starts."""
    head = file.read(_LOCAL_HEADER.size + 512, position)
    magic, flags, _, _, name_length, extra_length = _LOCAL_HEADER.unpack_from(head)
    if magic != ZIP_MAGIC:
        raise ValueError("a record of the zip archive has no header")
    name = head[_LOCAL_HEADER.size :][:name_length].decode(errors="replace")
    return name, flags, position + _LOCAL_HEADER.size + name_length + extra_length


def _data_start(file: Region, info: zipfile.ZipInfo) -> int:
    if info.compress_type != zipfile.ZIP_STORED:
        raise UnsupportedError(
            "Its records are compressed, which torch.save never does. Load and save it again with torch."
        )
    return _local_header(file, natural(info.header_offset))[2]


def _record_bytes(file: Region, info: zipfile.ZipInfo) -> bytes:
    limits.enforce("The size of its pickle in bytes", info.file_size, PICKLE_BYTES)
    data = file.read(info.file_size, _data_start(file, info))
    if info.CRC and zlib.crc32(data) != info.CRC:
        raise DamagedError(f"{file.file} is corrupt: {info.filename} does not match its CRC.")
    return data


def _read_without_directory(file: Region) -> Source:
    """Walks the records from the front. The pickle comes first, and tells how long each storage is."""
    cut_short = (
        f"{file.file} is cut short: its zip directory is missing, as happens when a disk fills during torch.save."
    )
    stream, storages = RegionFile(file), _Storages(file)
    try:
        start = stream.seek(_local_header(file, 0)[2])
        graph = read_pickle(stream)
    except (ValueError, LookupError, AttributeError, struct.error):
        raise DamagedError(f"{cut_short} Not even its list of tensors is whole, so nothing can be recovered.") from None
    crc, position = _after_data(file, stream.tell())
    if crc and zlib.crc32(file.read(stream.tell() - start, start)) != crc:
        raise DamagedError(f"{cut_short} Its list of tensors is corrupt too, so nothing can be recovered.")
    source = _source("torch file", graph, storages, stream.tell())
    source.problem = cut_short
    for region, _ in storages.regions.values():
        region.problem, region.usable = cut_short, 0
    while position is not None:
        position = _next_record(file, position, storages, cut_short)
    return source


def _next_record(file: Region, position: int, storages: _Storages, cut_short: str) -> int | None:
    try:
        name, flags, start = _local_header(file, position)
    except (ValueError, struct.error):
        return None
    key = name.partition("/")[2].removeprefix("data/")
    if key not in storages.regions:
        data = file.read(_SMALL_RECORD_BYTES, start).partition(_DESCRIPTOR)[0]
        if key == "byteorder" and data.startswith(b"b"):
            _require_little_endian(data)
        return _after_data(file, start + len(data))[1] if flags & _HAS_DESCRIPTOR else start
    length = storages.regions[key][0].length
    crc, following = _after_data(file, start + length) if flags & _HAS_DESCRIPTOR else (None, start + length)
    region = storages.place(key, start, crc)
    if region.problem:
        region.problem = cut_short
    elif crc is None and file.read(4, start + length) == bytes(4):
        # Zeros where the CRC should be: the file has its length, but this part of it never reached the disk.
        region.problem, region.usable = cut_short, 0
    return following


def _after_data(file: Region, position: int) -> tuple[int | None, int | None]:
    """A record's CRC, and where the next record starts; None for what the file no longer has."""
    tail = file.read(28, position)
    if len(tail) < 8 or not tail.startswith(_DESCRIPTOR):
        return None, None
    following = next((position + size for size in (16, 24) if tail[size : size + 4] == ZIP_MAGIC), None)
    return int.from_bytes(tail[4:8], "little") or None, following
