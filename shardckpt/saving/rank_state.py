"""What one rank has to save."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardckpt.format.boxes import Box
from shardckpt.format.manifest import TRAINABLE_ONLY, Role
from shardckpt.format.trees import replaced
from shardckpt.format.values import OMITTED, Path, Tagged, Tree
from shardckpt.host.tensors import Held
from shardckpt.ranks.team import Team
from shardckpt.saving.hooks import SaveHooks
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


def state_of(target: Target, team: Team, trainable_only: bool) -> RankState:
    special = (found for each in target.frameworks.having(SaveHooks) if (found := each.capture(target, team)))
    capture = next(special, None) or Capture(target)
    left_out = _descriptions(frozen_base(capture), team) if trainable_only else {}
    tree = replaced(capture.tree, left_out)
    partial = TRAINABLE_ONLY if left_out else None
    return RankState(
        tree, capture.roles, partial, capture.generators, capture.objects, optimizer_states=capture.optimizer_states
    )


def _descriptions(base: dict[Path, Held], team: Team) -> dict[Path, Tree]:
    """What stands in the place of each tensor that is left out. The ranks add up the digest of a split one."""
    shares = {path: sums.part_sums(held) for path, held in base.items()}
    names = {path: f"{path!r} {held.form.holders.copy}" for path, held in base.items() if held.form.is_split}
    totals = team.exchange([(name, shares[path]) for path, name in names.items()], _added_up)
    digests = {path: totals[names[path]] if path in names else sums.combined(shares[path]) for path in base}
    return {
        path: Tagged(OMITTED, {"dtype": held.dtype, "shape": held.shape, "digest": digests[path]})
        for path, held in base.items()
    }


def _added_up(reports: Sequence[Sequence[tuple[str, Sequence[tuple[Box, int]]]]]) -> dict[str, int]:
    shares: dict[str, list[tuple[Box, int]]] = {}
    for report in reports:
        for name, part_sums in report:
            shares.setdefault(name, []).extend(part_sums)
    return {name: sums.combined(part_sums) for name, part_sums in shares.items()}
