"""Which checkpoints at a local path are this run's."""

import os
from collections.abc import Callable

from shardckpt.format import names
from shardckpt.nodes.spread import TierDir
from shardckpt.ranks.team import Team
from shardckpt.run.folders import Committed
from shardckpt.run.listing import Run
from shardckpt.run.scanning import Scanner
from shardckpt.saving.options import LocalTier
from shardckpt.saving.places import Places
from shardckpt.storage.explain import explaining
from shardckpt.storage.node_local import NodeLocal


def tier_for(durable: Places, local: NodeLocal, team: Team) -> TierDir:
    """They have the id of the durable folder's run, and that folder as their home."""
    newest: list[Committed] = []

    def identify(_: object) -> tuple[str, str]:
        with explaining(f"look at {durable.dir}"):
            run = Run(durable.dir, durable.fallback, Scanner(closely=False))
        newest.extend(run.committed[:1])
        return run.run_id or os.urandom(16).hex(), str(durable.dir.physical)

    run_id, home = team.exchange(None, identify)
    return TierDir(local.path, copies=local.copies, tier=LocalTier(run_id, home, next(iter(newest), None)))


def note_the_id(durable: Places, tier: LocalTier) -> None:
    """Until its first upload, only this tells the run from an earlier one in that folder, which has been deleted."""
    if tier.newest is None:
        with explaining(f"save to {durable.dir}"):
            durable.dir.make_folders()
            (durable.dir / f"{names.RUN_PREFIX}{tier.run}").touch()
            durable.dir.sync()


def owed_steps(local: Run, tier: LocalTier, start: int, is_due: Callable[[int, float], bool]) -> list[int]:
    """Those that the last job did not live to upload. `is_due` takes a step, and its age over the newest upload."""
    uploaded_at = tier.newest.summary.created if tier.newest else None
    saved_at = _times_by_step(local, up_to=start)
    owed = []
    for step, time in saved_at.items():
        if time > (uploaded_at or 0):
            # The clock can make only the newest one due.
            age = time - (uploaded_at or min(saved_at.values())) if step == start else 0
            if is_due(step, age):
                owed.append(step)
    return owed


def _times_by_step(local: Run, up_to: int) -> dict[int, float]:
    """When each whole checkpoint was saved, from the oldest on."""
    whole = (each for each in reversed(local.committed) if not (each.problem or each.parts.lacking))
    return {each.step: each.summary.created or 0 for each in whole if each.step is not None and each.step <= up_to}
