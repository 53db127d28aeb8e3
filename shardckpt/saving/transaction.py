"""The one path from planned shards to a committed checkpoint. This is each rank's side; `commit` is the first's."""

import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardckpt.errors import DamagedError
from shardckpt.format.index import ShardRecord, index_name
from shardckpt.ranks.team import Team
from shardckpt.run.folders import Committed, examine
from shardckpt.saving.coordinator import Committer, Draft
from shardckpt.saving.options import WriteOptions
from shardckpt.storage.cancellation import pause
from shardckpt.storage.explain import detail_of
from shardckpt.storage.location import Location
from shardckpt.stream import trust
from shardckpt.stream.writer import ShardWriter, write_checked


@dataclass(frozen=True)
class SaveResult:
    """The bytes are those of all ranks."""

    path: Path | str
    step: int | None
    bytes_written: int
    bytes_reused: int


def write_checkpoint(team: Team, draft: Draft, options: WriteOptions) -> SaveResult:
    with closing(Committer(team, draft, options).orders()) as orders:
        next(orders)
        order = team.exchange(sum(job.size for job in draft.jobs), orders.send)
        while order["do"] != "return":
            order = team.exchange(_carry_out(order, team, draft, options), orders.send)
    return SaveResult(_located(options, order["folder"]).public, draft.step, order["written"], order["reused"])


def _located(options: WriteOptions, reference: tuple[int, str]) -> Location:
    place, name = options.places[reference[0]], reference[1]
    assert place
    return place / name if name else place


def _carry_out(order: dict[str, Any], team: Team, draft: Draft, options: WriteOptions) -> dict[str, Any]:
    if order["do"] == "wait":
        return {}
    report: dict[str, Any] = {}
    folder = _located(options, order["folder"])
    sources = [_located(options, source) for source in order["sources"]]
    try:
        if team.rank and not _appears(folder / order["owner"], team.patience):
            return {"unshared": True}
        if order["distrust"]:
            trust.revoke_all()
        known = _compressed_shards(sources, team.rank) if options.compress else {}
        writer = ShardWriter(folder, sources, options.compress, options.verify, known, draft.on_stored)
        if order["do"] == "reuse":
            writer.write(draft.jobs, only_reuse=True)
        else:
            writer.write(draft.jobs, options.progress)
            draft.check_unchanged()
            indexes = [(index_name(data), data) for data in draft.indexes()]
            for name, data in indexes:
                (folder / name).remove()  # an earlier attempt's
                write_checked(folder / name, data, options.verify)
            report["indexes"] = [(name, len(data)) for name, data in indexes]
    except OSError as error:
        report["failure"] = (error.errno, detail_of(error))
    stored = [(job.record.name, job.record.size, job.reused) for job in draft.jobs if job.record and job.home == folder]
    missing = sum(job.record.size if job.record else job.size for job in draft.jobs if job.home != folder)
    return {**report, "shards": stored, "missing": missing}


def _appears(file: Location, patience: float) -> bool:
    deadline = time.monotonic() + patience
    while not file.stat():
        if time.monotonic() > deadline:
            return False
        pause(0.1)
    return True


def _compressed_shards(sources: list[Location], rank: int) -> dict[str, ShardRecord]:
    known = {}
    for source in sources:
        with suppress(DamagedError, OSError):
            if isinstance(folder := examine(source), Committed) and rank < len(folder.manifest.indexes):
                known.update({s.compressed.original: s for s in folder.open().shards([rank]) if s.compressed})
    return known
