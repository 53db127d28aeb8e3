"""The one path from a draft to a committed checkpoint, which every rank follows. `coordinator` decides each turn."""

import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from shardckpt.errors import ShardckptError
from shardckpt.format.index import ShardRecord, index_name
from shardckpt.host import machine
from shardckpt.host.fan_out import fan_out
from shardckpt.host.workspace import Workspace
from shardckpt.ranks.team import Team
from shardckpt.run.folders import Committed, examine
from shardckpt.saving.commit.coordinator import Coordinator
from shardckpt.saving.commit.history import RunHistory
from shardckpt.saving.commit.messages import Done, Failed, Order, Report, Unshared, Write, Written
from shardckpt.saving.commit.steps import await_files
from shardckpt.saving.draft import Draft
from shardckpt.saving.options import WriteOptions
from shardckpt.shards.writing.folder_store import write_checked
from shardckpt.shards.writing.sources import ShardSource
from shardckpt.shards.writing.writer import Destination, ShardWriter
from shardckpt.storage.cancellation import pause
from shardckpt.storage.explain import detail_of
from shardckpt.storage.location import Location
from shardckpt.text import byte_size, log


@dataclass(frozen=True)
class SaveResult:
    """What a save wrote. Byte counts are totals over all ranks.

    `seconds` is from the call to the end, and `blocked_seconds` the part of that for which the caller waited.
    """

    path: Path | str
    step: int | None
    bytes_written: int
    bytes_reused: int
    seconds: float = field(default=0.0, compare=False)
    blocked_seconds: float = field(default=0.0, compare=False)


class Transaction:
    """Use it in a `with` block, whose end gives up the folders that it has claimed."""

    def __init__(
        self,
        team: Team,
        step: int | None,
        options: WriteOptions,
        workspace: Workspace,
        history: RunHistory,
    ) -> None:
        self.team, self.options, self.workspace = team, options, workspace
        self._step = step
        self.began = time.monotonic()
        self._exits = ExitStack()
        if options.places.dir.is_spread:
            history = history.for_one_call()
        self.coordinator = Coordinator(team, step, options, workspace, history)  # used on the first rank

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(self, *details: Any) -> None:
        self._exits.callback(self.coordinator.close)
        self._exits.__exit__(*details)

    def run(self, draft: Draft[ShardSource], order: Order | None = None, threads: int | None = None) -> SaveResult:
        """`order` is given where the transaction has begun as a part of an earlier exchange."""
        self._exits.enter_context(self.options.places.joined(self.team, self.workspace))
        threads = self.options.places.threads_for_own_shards(threads or machine.threads())
        writer = ShardWriter(draft.shards, self.workspace, self.options.compress, self.options.verify, threads)
        order = order or self.begin(draft)
        while not isinstance(order, Done):
            report = self.write(order, draft, writer) if isinstance(order, Write) else None
            order = self.commit(report, draft)
        path, seconds = self.options.places.located(order.folder).public, time.monotonic() - self.began
        return SaveResult(path, self._step, order.written, order.reused, seconds, seconds)

    def log_saved(self, result: SaveResult) -> None:
        if self.team.rank == 0:
            log.info(
                "Saved %s%s: step %s, %s. Training was blocked for %.2f s, of %.2f s in all.",
                result.path,
                " in the local tier" if self.options.tier else "",
                result.step,
                byte_size(result.bytes_written + result.bytes_reused),
                result.blocked_seconds,
                result.seconds,
            )

    def begin(self, draft: Draft[ShardSource]) -> Order:
        """The first rank claims a folder with room for all ranks' shards."""
        return self.team.exchange(draft.size, self.coordinator.begin)

    def write(self, order: Write, draft: Draft[ShardSource], writer: ShardWriter) -> Report:
        """Each rank by itself stores those of its shards that are still missing, and its index."""
        places = self.options.places
        whole = places.located(order.folder)
        folder = places.on_this_machine(whole) or whole

        def outcome(indexes: tuple[tuple[str, int], ...] = ()) -> Written:
            shards = tuple((record.name, record.size, reused) for record, _, reused in writer.stored_in(folder))
            stores = range(len(places.machines_for(whole, self.team.rank)))
            missing = tuple(writer.bytes_missing_in(folder, position) for position in stores)
            return Written(shards, indexes, missing, tuple(draft.non_finite() if indexes else ()))

        try:
            if self.team.rank and not _appears(folder / order.owner, self.team):
                return Unshared()
            if order.distrust:
                self.workspace.trusted.revoke_all()
            earlier = [places.located(each) for each in order.earlier if places.knows(each)]
            others = places.other_stores(whole, earlier, self.team.rank, self.options.verify, order.distrust)
            earlier = list(filter(None, map(places.on_this_machine, earlier)))
            destination = Destination(folder, earlier, self._compressed_shards(earlier), others)
            if order.only_reuse:
                writer.write(destination, only_reuse=True)
                return outcome()
            writer.write(destination, self.options.progress)
            indexes = draft.indexes([shard.record for shard in writer.stored_in(folder)])
            written = tuple(fan_out(folder, partial(self._write_index, folder), indexes))
            to_see = {} if folder.is_in_a_bucket else dict(written)  # where a file shows whole once it is written
            await_files(folder, to_see | writer.unseen_in(folder), time.monotonic() + self.team.patience)
            return outcome(written)
        except OSError as error:
            return Failed(**vars(outcome()), errno=error.errno, detail=detail_of(error))

    def commit(self, report: Report, draft: Draft[ShardSource]) -> Order:
        """The first rank writes the manifest if all is stored. Otherwise it finds room and orders another round."""
        return self.team.exchange(report, partial(self.coordinator.commit, draft.manifest))

    def _write_index(self, folder: Location, data: bytes) -> tuple[str, int]:
        file = folder / index_name(data)
        if not file.is_in_a_bucket:  # where it is whole, and so counts as written
            file.remove()  # an earlier attempt's
        write_checked(file, data, self.options.verify, self.workspace.slots)
        return file.name, len(data)

    def _compressed_shards(self, earlier: list[Location]) -> dict[str, ShardRecord]:
        """This rank's compressed shards in those folders, by the names that they would have uncompressed."""
        known: dict[str, ShardRecord] = {}
        if not self.options.compress:
            return known
        for location in earlier:
            with suppress(ShardckptError, OSError):
                folder = examine(location)
                if isinstance(folder, Committed) and self.team.rank < (folder.summary.ranks or 0):
                    shards = folder.open(self.workspace).shards([self.team.rank])
                    known.update((shard.compressed.original, shard) for shard in shards if shard.compressed)
        return known


def _appears(file: Location, team: Team) -> bool:
    deadline = time.monotonic() + team.patience
    while not (file.stat() or file.stat_afresh()):
        if time.monotonic() > deadline or (file.is_mounted and file.is_on_a_local_disk):  # which never lags
            team.raise_if_given_up()
            return False
        team.raise_if_given_up()  # an interrupted first rank takes the file away
        pause(0.25)
    return True
