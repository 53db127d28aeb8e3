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
    since = tier.newest.summary.created if tier.newest else None
    whole = [each for each in reversed(local.committed) if not (each.problem or each.parts.lacking)]
    times = {each.step: each.summary.created or 0 for each in whole if each.step is not None and each.step <= start}
    later = {step: time - (since or min(times.values())) for step, time in times.items() if time > (since or 0)}
    return [step for step, age in later.items() if is_due(step, age if step == start else 0)]
