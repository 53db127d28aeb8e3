"""What every reader gives, and every writer takes."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardckpt.errors import DamagedError
from shardckpt.format import limits
from shardckpt.format.copies import Copies
from shardckpt.format.manifest import MODULE, Metrics, Role
from shardckpt.format.trees import ABSENT, branches, lookup
from shardckpt.format.values import Path
from shardckpt.storage.location import Location
from shardckpt.text import dotted

METADATA = "metadata"  # the detail that has a safetensors header's own entries
CONFIG_IS_GIVEN = "config_given"  # the detail of a module whose config was not saved with it


class WantedCopies(NamedTuple):
    """What to make of copies that differ between the ranks that saved a checkpoint."""

    side_by_side: Collection[str] = ()  # the kinds that come as {rank: value}. The others follow the rule for copies.
    rank: int | None = None  # whose to take
    is_for_a_run: bool = False  # which keeps them as they are


@dataclass
class Source:
    """A tree in the codec's terms, whose tensors are read on demand."""

    kind: str
    tree: Any
    roles: dict[Path, Role] = field(default_factory=dict)
    step: int | None = None
    partial: str | None = None
    problem: str | None = None  # damage to the file as a whole
    base_digests: dict[Path, Any] = field(default_factory=dict)  # of what trainable_only left out
    metrics: Metrics = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # what its reader and the edits have dropped so far
    files: list[str] = field(default_factory=list)  # of its folder, those that were read but hold no tensor
    quantized: set[int] = field(default_factory=set)  # ids of codes and scales, from before any were picked
    for_a_resume: dict[str, Any] = field(default_factory=dict)  # more entries of the tree, for a run alone
    generators: Any = None  # the random generators of a checkpoint that one process saved
    generators_by_rank: Callable[[], list[Any]] = list
    small_files: dict[str, Location] = field(default_factory=dict)  # that lie beside the weights, by path
    check_small_files: Callable[[], None] = lambda: None
    own_to_ranks: list[str] = field(default_factory=list)  # what only the ranks that saved it can resume from
    drifted: list[Path] = field(default_factory=list)  # replicas of which the tree has only the first holder's
    # For a conversion from run to run:
    ranks: int = 1
    copies: dict[Path, Copies] = field(default_factory=dict)
    by_rank: set[Path] = field(default_factory=set)  # those of its paths at which the tree has {rank: value}

    def details(self, path: Path) -> dict[str, Any]:
        """What is known of the module at `path`, such as its config."""
        return self.roles.setdefault(path, Role(MODULE, {})).details

    def other_ranks_copies(self) -> list[str]:
        """Of a tensor that had drifted apart between the ranks, the tree has only the first rank's."""
        paths = [at for at in self.drifted if lookup(self.tree, at) is not ABSENT]
        return [f"the other ranks' copies of {name}" for name in sorted(map(dotted, paths))]


def beside(tree: Any, kept: Iterable[Path]) -> list[str]:
    """The names of the largest subtrees that hold none of these paths."""
    kept = set(kept)
    above = {path[:end] for path in kept for end in range(len(path))}

    def visit(node: Any, path: Path) -> list[str]:
        if path not in above:
            return [] if path in kept else [dotted(path)]
        return [name for key, child in branches(node) for name in visit(child, (*path, key))]

    return visit(tree, ())


def step_in(tree: Any, key: str) -> int | None:
    step = lookup(tree, (key,))
    if type(step) is float and step.is_integer():  # as some tools write JSON's numbers
        step = int(step)
    return step if type(step) is int and step in limits.STEPS else None


def json_object(data: bytes | str, file: object) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{file} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise DamagedError(f"{file} does not hold a JSON object.")
    return value
