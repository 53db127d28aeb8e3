"""copy: a verified, resumable copy of a checkpoint into another run folder."""

from shardckpt.errors import UsageError
from shardckpt.ranks.team import Team
from shardckpt.run.folders import Committed
from shardckpt.run.listing import Run, one_checkpoint
from shardckpt.run.verify import findings_in
from shardckpt.saving.coordinator import Draft
from shardckpt.saving.options import WriteOptions
from shardckpt.saving.transaction import SaveResult, write_checkpoint
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, locate
from shardckpt.stream.workers import ProgressCallback
from shardckpt.stream.writer import Job


class _Copy(Draft):
    """The same bytes under the same names, so the copy keeps its place in the run's order."""

    def __init__(self, source: Committed) -> None:
        checkpoint = source.open()
        shards = {shard.name: shard for shard in checkpoint.shards(range(checkpoint.ranks))}
        checkpoint.require(shards)
        self.step = source.step
        self.jobs = [Job(shard.size, record=shard, home=source.location) for shard in shards.values()]
        self._indexes = [checkpoint.index_bytes(rank) for rank in range(checkpoint.ranks)]
        self._manifest = source.manifest_bytes

    def indexes(self) -> list[bytes]:
        return self._indexes

    def manifest(self, run: str, sequence: int, indexes: tuple[str, ...], files: dict[str, int]) -> bytes:
        return self._manifest


def copy(
    src: PathLike, dst: PathLike, *, step: int | None = None, progress: ProgressCallback | None = None
) -> SaveResult:
    """Copies one checkpoint into the run folder `dst`. Every byte is checked when read and read back when written."""
    origin, destination = locate(src), locate(dst)
    with explaining(f"copy {origin} to {destination}"):
        source = one_checkpoint(Run(origin), step)
        if destination in (source.location, source.location.parent):
            raise UsageError(f"{source.location} is already in {destination}. Copy it to another folder.")
        for existing in Run(destination).committed:
            if existing.manifest_bytes == source.manifest_bytes:
                if not findings_in(existing, progress):
                    return SaveResult(existing.location.public, source.step, 0, existing.describe().size)
            elif existing.manifest.run != source.manifest.run or existing.manifest.sequence == source.manifest.sequence:
                raise UsageError(f"{destination} holds another run ({existing.location.name}). Copy to a new folder.")
        return write_checkpoint(Team(), _Copy(source), WriteOptions(destination, verify=True, progress=progress))
