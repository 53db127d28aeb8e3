"""What one rank has to save."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardckpt.format.boxes import Box
from shardckpt.format.manifest import TRAINABLE_ONLY, Role
from shardckpt.format.trees import replaced
from shardckpt.format.values import OMITTED, Path, Tagged, Tree
from shardckpt.host.tensors import Held
from shardckpt.host.workspace import Workspace
from shardckpt.ranks.team import Team
from shardckpt.saving.hooks import SaveHooks
from shardckpt.shards.writing.digests import TensorDigests
from shardckpt.state.base_model import frozen_base
from shardckpt.state.capture import Capture
from shardckpt.state.target import Target
from shardckpt.state.tensors import sums


class RankState(NamedTuple):
    tree: Tree  # its tensors are Held
    roles: dict[Path, Role]
    partial: str | None = None
    generators: Tree = None
    objects: Collection[Path] = ()  # where a state_dict() of no known form begins
    open_branches: Collection[Path] = ()  # whose entries are compared one by one, even where none is a tensor
    values_are_replicas: bool = False  # as a framework has declared of all that is no weight
    optimizer_states: Collection[Path] = ()  # the `state` of each optimizer that shows only as a state dict


def state_of(target: Target, team: Team, trainable_only: bool, workspace: Workspace) -> RankState:
    special = (found for each in target.frameworks.having(SaveHooks) if (found := each.capture(target, team)))
    capture = next(special, None) or Capture(target)
    left_out = _descriptions(frozen_base(capture), team, workspace) if trainable_only else {}
    tree = replaced(capture.tree, left_out)
    partial = TRAINABLE_ONLY if left_out else None
    return RankState(
        tree, capture.roles, partial, capture.generators, capture.objects, optimizer_states=capture.optimizer_states
    )


def _descriptions(base: dict[Path, Held], team: Team, workspace: Workspace) -> dict[Path, Tree]:
    """What stands in the place of each tensor that is left out. The ranks add up the digest of a split one."""
    shares = dict(zip(base, _part_sums(list(base.values()), workspace), strict=True))
    names = {path: f"{path!r} {held.form.holders.copy}" for path, held in base.items() if held.form.is_split}
    totals = team.exchange([(name, shares[path]) for path, name in names.items()], _added_up)
    digests = {path: totals[names[path]] if path in names else sums.combined(shares[path]) for path in base}
    return {
        path: Tagged(OMITTED, {"dtype": held.dtype, "shape": held.shape, "digest": digests[path]})
        for path, held in base.items()
    }


def _part_sums(tensors: list[Held], workspace: Workspace) -> list[sums.PartSums]:
    """On a CPU, hashing is several times as fast as these sums, and shows which of the last save's still hold."""
    on_the_cpu = [held for held in tensors if held.form.device.type == "cpu"]
    digests = TensorDigests(workspace).of(on_the_cpu, on_the_host=set(on_the_cpu))
    keys = {held: (digest, held.dtype, held.form.boxes) for held, digest in zip(on_the_cpu, digests, strict=True)}
    known = workspace.base_sums
    found = {held: known.get(keys.get(held)) or sums.part_sums(held) for held in tensors}
    known.clear()
    known.update((key, found[held]) for held, key in keys.items())
    return [found[held] for held in tensors]


def _added_up(reports: Sequence[Sequence[tuple[str, Sequence[tuple[Box, int]]]]]) -> dict[str, int]:
    shares: dict[str, list[tuple[Box, int]]] = {}
    for report in reports:
        for name, part_sums in report:
            shares.setdefault(name, []).extend(part_sums)
    return {name: sums.combined(part_sums) for name, part_sums in shares.items()}
