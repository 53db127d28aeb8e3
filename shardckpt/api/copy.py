"""copy: a verified, resumable copy of a checkpoint into another run folder."""

from shardckpt.api.session import session_after_saves_to
from shardckpt.errors import UsageError
from shardckpt.host.workers import ProgressCallback
from shardckpt.host.workspace import Workspace
from shardckpt.run.folders import Committed
from shardckpt.run.listing import Run
from shardckpt.run.selectors import again_if_pruned, one_checkpoint, selector
from shardckpt.run.trainer.output import run_at
from shardckpt.run.verify import findings_in
from shardckpt.saving.commit.transaction import SaveResult
from shardckpt.saving.draft import Draft
from shardckpt.saving.options import WriteOptions
from shardckpt.saving.places import Places
from shardckpt.shards.writing.sources import FileShard, StoredShard
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, locate


def copy(
    src: PathLike,
    dst: PathLike,
    *,
    step: int | str | None = None,
    check_space: bool = True,
    progress: ProgressCallback | None = None,
) -> SaveResult:
    """Copies one checkpoint into the run folder `dst`. Every byte is checked when read and read back when written."""
    origin, destination = locate(src), locate(dst)
    session = session_after_saves_to(origin, destination)

    def copy_one(picked: list[Committed]) -> SaveResult:
        picked.append(source := one_checkpoint(run_at(origin), selector(step)))
        if destination in (source.location, source.location.parent, source.place):
            raise UsageError(f"{source.location} is already in {destination}. Copy it to another folder.")
        for existing in Run(destination).committed:
            if existing.is_same_as(source):
                if not findings_in(existing, session.workspace, progress):
                    return SaveResult(existing.location.public, source.step, 0, existing.describe().size)
            elif existing.summary.run != source.summary.run or existing.sequence == source.summary.sequence:
                raise UsageError(f"{destination} holds another run ({existing.location.name}). Copy to a new folder.")
        options = WriteOptions(Places(destination), verify=True, check_space=check_space, progress=progress)
        with session.transaction_aside(source.step, options) as transaction:
            return transaction.run(_draft_of(source, session.workspace))

    with explaining(f"copy {origin} to {destination}"):
        return again_if_pruned(copy_one)


def _draft_of(source: Committed, workspace: Workspace) -> Draft[FileShard]:
    """The same bytes under the same names, so the copy keeps its place in the run's order."""
    checkpoint = source.open(workspace)
    records = {record.name: record for record in checkpoint.shards(range(checkpoint.ranks))}
    checkpoint.require(records)
    shards = [FileShard(at, StoredShard(record, source.location)) for at, record in enumerate(records.values())]
    indexes = [checkpoint.index_bytes(rank) for rank in range(checkpoint.ranks)]
    manifest = source.manifest_bytes()
    return Draft(shards, lambda _: indexes, lambda _: manifest)
