"""copy: a verified, resumable copy of a checkpoint into another run folder."""

from shardckpt.api.session import current_session
from shardckpt.errors import UsageError
from shardckpt.ranks.team import Team
from shardckpt.run.folders import Committed
from shardckpt.run.listing import Run, one_checkpoint
from shardckpt.run.verify import findings_in
from shardckpt.saving.draft import Draft
from shardckpt.saving.options import WriteOptions
from shardckpt.saving.transaction import SaveResult
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, locate
from shardckpt.stream.sources import FileShard, StoredShard
from shardckpt.stream.workers import ProgressCallback
from shardckpt.stream.workspace import Workspace


def copy(
    src: PathLike, dst: PathLike, *, step: int | None = None, progress: ProgressCallback | None = None
) -> SaveResult:
    """Copies one checkpoint into the run folder `dst`. Every byte is checked when read and read back when written."""
    origin, destination, session = locate(src), locate(dst), current_session()
    with explaining(f"copy {origin} to {destination}"):
        source = one_checkpoint(Run(origin), step)
        if destination in (source.location, source.location.parent):
            raise UsageError(f"{source.location} is already in {destination}. Copy it to another folder.")
        for existing in Run(destination).committed:
            if existing.manifest_bytes == source.manifest_bytes:
                if not findings_in(existing, session.workspace, progress):
                    return SaveResult(existing.location.public, source.step, 0, existing.describe().size)
            elif existing.manifest.run != source.manifest.run or existing.manifest.sequence == source.manifest.sequence:
                raise UsageError(f"{destination} holds another run ({existing.location.name}). Copy to a new folder.")
        options = WriteOptions(destination, verify=True, progress=progress)
        with session.transaction(Team(), source.step, options) as transaction:
            return transaction.run(_draft_of(source, session.workspace))


def _draft_of(source: Committed, workspace: Workspace) -> Draft[FileShard]:
    """The same bytes under the same names, so the copy keeps its place in the run's order."""
    checkpoint = source.open(workspace)
    records = {record.name: record for record in checkpoint.shards(range(checkpoint.ranks))}
    checkpoint.require(records)
    shards = [FileShard(at, StoredShard(record, source.location)) for at, record in enumerate(records.values())]
    indexes = [checkpoint.index_bytes(rank) for rank in range(checkpoint.ranks)]
    return Draft(shards, lambda _: indexes, lambda *_: source.manifest_bytes)
