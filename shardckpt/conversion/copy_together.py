"""copy from a NodeLocal, in which every rank takes a share."""

from dataclasses import asdict
from typing import Any

from shardckpt.api.one_for_all import public_path
from shardckpt.api.session import current_session
from shardckpt.api.teams import team_for
from shardckpt.conversion.copy_job import CopyJob
from shardckpt.host.workers import ProgressCallback
from shardckpt.loading.choice import Choice
from shardckpt.nodes.gathering import Offer
from shardckpt.nodes.spread import joined, locate_run
from shardckpt.run.folders import path_below
from shardckpt.run.selectors import Selector
from shardckpt.saving.commit.history import RunHistory
from shardckpt.saving.commit.transaction import SaveResult, Transaction
from shardckpt.saving.options import WriteOptions
from shardckpt.saving.places import Places
from shardckpt.storage.access import audience_of
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, locate
from shardckpt.storage.node_local import NodeLocal


def copy_together(
    src: NodeLocal,
    destination: Location,
    step: Selector,
    check_space: bool,
    progress: ProgressCallback | None,
    group: Any,
) -> SaveResult:
    """Without a step, it takes the newest checkpoint that the machines can complete."""
    session, origin = current_session(), locate_run(src)
    jobs: list[CopyJob] = []  # one, on the first rank

    def choose(_: object) -> Offer | dict[str, Any]:
        source, own = Choice(origin, None, step).current(), locate(src.path)
        audience = audience_of([own, own / path_below(origin, source.location)])
        jobs.append(job := CopyJob(source, destination, audience, session.workspace))
        if not (made := job.find_made(progress)):
            return Offer.of(origin, source)
        job.move_labels(made, session.runs.scanner)
        return {**asdict(made), "path": str(made.path)}

    with (
        session.one_at_a_time,
        team_for(f"copy(step={step})", session.store_clients, {"group": group}) as team,
        explaining(f"copy {origin} to {destination}"),
        joined(origin, team, session.workspace),
    ):
        offer = team.exchange(None, choose)
        if not isinstance(offer, Offer):
            return SaveResult(**{**offer, "path": public_path(offer["path"])})
        options = WriteOptions(Places(destination), verify=True, progress=progress)
        if jobs:
            options = jobs[0].options(options.places, check_space, progress)
        draft = offer.draft(origin, team, session.workspace, lambda outcome: jobs[0].manifest()(outcome))
        with Transaction(team, offer.step, options, session.workspace, RunHistory()) as transaction:
            result = transaction.run(draft)
        team.exchange(None, lambda _: jobs[0].move_labels(result, session.runs.scanner))
        return result
