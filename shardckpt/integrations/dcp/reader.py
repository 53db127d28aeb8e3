"""DCP's StorageReader."""

import os
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from torch.distributed.checkpoint import LoadPlan, LoadPlanner, Metadata, StorageReader
from torch.futures import Future

from shardckpt.api.session import current_session, session_after_saves_to
from shardckpt.api.teams import team_for
from shardckpt.arguments import checked
from shardckpt.checkpoint import view
from shardckpt.errors import DamagedError
from shardckpt.frameworks.dcp.metadata import Outline, metadata_of
from shardckpt.host.interpreter import unhindered
from shardckpt.host.workers import ProgressCallback
from shardckpt.integrations.dcp.following import Following, Looking, Sight
from shardckpt.integrations.dcp.members import team_of, with_members
from shardckpt.integrations.dcp.outline import outline_of, stored_entries
from shardckpt.loading.choice import Choice
from shardckpt.loading.following import follow, viewed
from shardckpt.loading.leader import Leader
from shardckpt.loading.loader import LoadResult
from shardckpt.loading.options import ReadOptions
from shardckpt.nodes.spread import joined, locate_run
from shardckpt.ranks.team import Team
from shardckpt.run.divergence import has_diverged
from shardckpt.run.folders import Committed
from shardckpt.run.listing import Run
from shardckpt.run.scanning import Scanner
from shardckpt.run.search import warn_of_fallback
from shardckpt.run.selectors import selector
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, PathLike, StorageOptions, locate
from shardckpt.storage.node_local import NodeLocal
from shardckpt.storage.urls import with_options
from shardckpt.text import log


class Reader(StorageReader):
    """Gives DCP the newest intact checkpoint in `dir`, or exactly the one that is named, and checks every byte.

    After a load, `step` and `result` say which that was. Further loads through this reader stay with it, so that a
    model and its optimizer never come from different steps.
    """

    _has_diverged: Callable[[Committed], bool] | None = None

    def __init__(
        self,
        dir: PathLike | NodeLocal,
        *,
        step: int | str | None = None,
        rank: int | None = None,
        fallback: PathLike | None = None,
        storage_options: StorageOptions = None,
        progress: ProgressCallback | None = None,
        group: Any = None,
        alone: bool = False,
        timeout: float | timedelta | None = None,
    ) -> None:
        team_options = {"group": group, "alone": alone, "timeout": timeout}
        places = checked({"dir": dir, "fallback": fallback, "storage_options": storage_options})
        checked({"step": step, "rank": rank, "progress": progress, **team_options})
        dir, fallback, self._storage_options = places["dir"], places["fallback"], storage_options
        self._dir, self._wanted = locate_run(dir), selector(step)
        self._rank = rank
        self._fallback = None if fallback is None else locate(fallback)
        self._progress = current_session().one_at_a_time.as_callback(progress)
        self._team_options: dict[str, Any] = team_options
        self._loaded: Location | None = None
        self._outline: Outline = {}  # what the planner was told
        self.result: LoadResult | None = None

    @property
    def step(self) -> int | None:
        """The step that was loaded."""
        return self.result.step if self.result else None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if not checkpoint_id:
            return
        location = locate(with_options(checkpoint_id, self._storage_options))
        if location != self._dir:
            self._dir = location
            self._loaded = self.result = None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        """Each rank looks by itself, since programs also call this on one rank. The first rank chooses later."""
        options = self._options()
        session = session_after_saves_to(options.dir, options.fallback)
        # Which rank this is tells whose own values to offer, in what shardckpt.save wrote.
        team = team_for(f"dcp.load(step={options.step})", session.store_clients, self._team_options)
        self._reader = view.Reader(team.rank, team.size, self._rank)
        with explaining(f"load from {options.dir}"), unhindered():
            folder, entries = self._look_together(team, options) if options.dir.is_spread else self._look_alone(options)
        self._outline = outline_of(entries)
        paths = {name: entry.path for name, entry in entries.items()}
        return metadata_of(self._outline, paths, folder.public)

    def _look_together(self, team: Team, options: ReadOptions) -> Sight:
        """No machine can tell by itself what a NodeLocal has."""
        session = current_session()
        looking = Looking(partial(viewed, options=options, reader=self._reader, workspace=session.workspace))
        with session.one_at_a_time, team, joined(options.dir, team, session.workspace):
            follow(team, Leader(options, team, self._has_diverged), looking)
        return looking.sight

    def _look_alone(self, options: ReadOptions) -> Sight:
        choice = Choice(options.dir, options.fallback, options.step, self._has_diverged)
        while True:
            folder = choice.current()
            try:
                checkpoint = folder.open(current_session().workspace)
                return folder.location, stored_entries(view.View(checkpoint, self._reader))
            except DamagedError as error:
                choice.reject(folder, str(error))

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return with_members(plans)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        options, began = self._options(), time.monotonic()
        team = team_of(plan, f"dcp.load(step={options.step})", self._team_options)
        view_of = partial(viewed, options=options, reader=self._reader, workspace=current_session().workspace)
        following = Following(team, view_of, self._outline, plan, planner, self._progress)
        with (
            team,
            explaining(f"load from {options.dir}"),
            joined(options.dir, team, current_session().workspace),
            unhindered(),
        ):
            order = follow(team, Leader(options, team, self._has_diverged), following)
        assert order
        following.reads.give_values()
        folder, manifest = following.reads.checkpoint.folder, following.reads.checkpoint.manifest
        warn_of_fallback(folder, order.damage)
        for remark in (*following.remarks, *order.remarks):
            log.warning("%s", remark)
        log.info("Loaded %s.", folder)
        seconds = time.monotonic() - began
        self.result = self.result or LoadResult(folder.public, manifest.step, (), tuple(order.damage), seconds)
        self._loaded = folder
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _options(self) -> ReadOptions:
        if self._loaded:
            return ReadOptions(self._loaded, rank=self._rank, progress=self._progress)
        return ReadOptions(self._dir, self._fallback, step=self._wanted, rank=self._rank, progress=self._progress)


class ResumingReader(Reader):
    """Like `resume`, it goes back to the last finite checkpoint of a run that has diverged."""

    _has_diverged = staticmethod(has_diverged)


def holds_a_run(dir: PathLike, fallback: PathLike | None = None) -> bool:
    """Whether a Reader is the one to open it. A damaged checkpoint counts, so that nobody starts afresh beside it."""
    location = locate(dir)
    with explaining(f"look at {location}"):
        if (entry := location.stat()) and not entry.is_folder:
            return False
        run = Run(location, locate(fallback) if fallback else None, Scanner(closely=False))
        return bool(run.committed or run.without_manifest or run.unreadable)
