"""Byte ranges of foreign files, and the checksums that some of them have."""

import io
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

from shardckpt.api.session import current_session
from shardckpt.errors import DamagedError, NotFoundError
from shardckpt.host.machine import cores
from shardckpt.host.workers import Progress, ProgressCallback, run_parallel
from shardckpt.storage.interface import File
from shardckpt.storage.location import Location

_CHECK_BYTES = 2 << 20


@dataclass(eq=False)
class Region:
    file: Location
    start: int
    length: int
    crc: int | None = None
    problem: str | None = None  # why not all of it can be trusted
    usable: int | None = None  # with a problem, how many leading bytes are there

    @classmethod
    def whole(cls, file: Location) -> "Region":
        entry = file.stat()
        if entry is None or entry.is_folder:
            raise NotFoundError(f"{file} does not exist. Check the path.")
        return cls(file, 0, entry.size)

    def part(self, start: int, length: int, crc: int | None = None) -> "Region":
        if start < 0 or length < 0:
            raise ValueError("a range is negative")
        part = Region(self.file, self.start + start, length, crc)
        if start + length > self.length:
            part.problem = f"{self.file} is cut short: it ends {start + length - self.length:,} bytes or more too soon."
            part.usable, part.crc = max(0, self.length - start), None
        return part

    def read_into(self, view: memoryview, position: int) -> None:
        if self.file.reading(lambda file: file.read_into(view, self.start + position)) < len(view):
            raise DamagedError(f"{self.file} is cut short, or changed while it was being read.")

    def read(self, length: int, position: int = 0) -> bytes:
        """Fewer bytes where the region ends."""
        return self.file.read(max(0, min(length, self.length - position)), self.start + position)

    def check(self) -> None:
        def checksum(file: File) -> int:
            crc = 0
            with current_session().workspace.slots.window() as buffer:
                for start in range(0, self.length, _CHECK_BYTES):
                    view = buffer.view[: min(_CHECK_BYTES, self.length - start)]
                    crc = zlib.crc32(view[: file.read_into(view, self.start + start)], crc)
            return crc

        if self.crc is not None and self.file.reading(checksum) != self.crc:
            end = self.start + self.length
            self.problem = f"{self.file} is corrupt: bytes {self.start:,} to {end:,} do not match their CRC."
            self.usable = 0


def check_all(regions: Iterable[Region], progress: ProgressCallback | None = None) -> None:
    """Sets `problem` on each region whose checksum fails."""
    pending = sorted({region for region in regions if region.crc is not None}, key=lambda region: -region.length)
    tracker = Progress(progress, sum(region.length for region in pending))

    def check(region: Region) -> None:
        region.check()
        tracker.advance(region.length)

    run_parallel(pending, check, min(cores(), 8))


class _RawRegion(io.RawIOBase):
    def __init__(self, region: Region) -> None:
        self._region, self._at = region, 0

    def readinto(self, into: memoryview) -> int:  # type: ignore[override]
        data = self._region.read(len(into), self._at)
        into[: len(data)] = data
        self._at += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._region.length)[whence])
        return self._at

    def readable(self) -> bool:
        return True

    seekable = readable


class RegionFile(io.BufferedReader):
    """The region as a file. A length that the file claims allocates no more than the file has."""

    def __init__(self, region: Region) -> None:
        super().__init__(_RawRegion(region), 1 << 16)
        self._length = region.length

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size if size is None else min(size, self._length))
