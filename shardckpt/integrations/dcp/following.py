"""What a rank does on each order of a load, inside DCP's `read_data`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.distributed.checkpoint import LoadPlan, LoadPlanner

from shardckpt.checkpoint import view
from shardckpt.frameworks.dcp.entries import Entry
from shardckpt.host.workers import ProgressCallback
from shardckpt.integrations.dcp.outline import Outline, outline_of, stored_entries
from shardckpt.integrations.dcp.reads import Reads
from shardckpt.loading.messages import Check, PassOn, Prepare, Prepared, Read, ReadTheRest, Share, Unlike
from shardckpt.loading.sharing.needs import by_kind, needs_of
from shardckpt.loading.sharing.relay import Relay
from shardckpt.ranks.team import Team
from shardckpt.shards.reading.scatter import Scatter
from shardckpt.storage.location import Location
from shardckpt.text import some_of

_FITS = Prepared((), (), {}, None, {}, ())


Sight = tuple[Location, dict[str, Entry]]  # a checkpoint's folder, and what it has for this rank


class Looking:
    """Follows a load only to see what the chosen checkpoint has. It reads no shard."""

    def __init__(self, view_of: Callable[[Prepare], view.View]) -> None:
        self._view_of = view_of

    def prepare(self, order: Prepare) -> Prepared:
        seen = self._view_of(order)
        self.sight: Sight = seen.checkpoint.folder, stored_entries(seen)
        return _FITS

    def _do_nothing(self, order: object) -> Any:
        return None

    share = check = read = pass_on = read_the_rest = _do_nothing


class Following:
    def __init__(
        self,
        team: Team,
        view_of: Callable[[Prepare], view.View],
        outline: Outline,
        plan: LoadPlan,
        planner: LoadPlanner,
        progress: ProgressCallback | None,
    ) -> None:
        self._team, self._view_of, self._outline = team, view_of, outline
        self._plan, self._planner, self._progress = plan, planner, progress

    def prepare(self, order: Prepare) -> Prepared | Unlike:
        seen = self._view_of(order)
        checkpoint, entries = seen.checkpoint, stored_entries(seen)
        self.remarks = seen.remarks
        if not order.split_otherwise and (outline := outline_of(entries)) != self._outline:
            names = (name for name in self._outline | outline if outline.get(name, 0) != self._outline.get(name, 0))
            return Unlike(f"{checkpoint.folder} cannot stand in: it has other keys or shapes ({some_of(names, 3)}).")
        self.reads = Reads(seen, entries, self._plan, self._planner)
        report = replace(_FITS, split_otherwise=sorted(seen.split_otherwise))
        if order.may_share:
            return replace(report, needs=needs_of(by_kind(self.reads.main)))
        self.reads.locate(self.reads.main)
        return report

    def share(self, order: Share) -> Prepared:
        self._relay = Relay(self._team, self.reads.main, order.circles)
        self.reads.locate(self._relay.own)
        return _FITS

    def check(self, order: Check) -> Prepared:
        raise AssertionError("it never asks for a first pass")

    def read(self, order: Read) -> None:
        self.reads.fill_tensors(self._progress)

    def pass_on(self, order: PassOn) -> str | None:
        return self._relay.run(self.reads.checkpoint.workspace.slots)

    def read_the_rest(self, order: ReadTheRest) -> None:
        Scatter(self.reads.checkpoint, self._relay.others).run()
