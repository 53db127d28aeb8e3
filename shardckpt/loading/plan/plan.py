"""The plan of one load. Making it changes nothing; its reads fill tensors, and its steps then do the rest."""

from typing import Any

from shardckpt.checkpoint.view import View
from shardckpt.format.manifest import Role
from shardckpt.format.trees import branches, is_branch, with_branches
from shardckpt.format.values import Path, Tree
from shardckpt.loading.match.reviving import Reviver
from shardckpt.loading.messages import Prepared
from shardckpt.loading.options import ReadOptions
from shardckpt.loading.plan.collectives import Collectives
from shardckpt.loading.plan.findings import LISTED_PROBLEMS, Findings
from shardckpt.loading.plan.reads import Reads
from shardckpt.loading.plan.renaming import Renaming
from shardckpt.loading.plan.tensors import LiveTensors
from shardckpt.loading.plan.undo import Exposure
from shardckpt.state.target import Target
from shardckpt.state.tensors.kinds import Step


class LoadPlan:
    def __init__(self, target: Target, view: View, options: ReadOptions) -> None:
        self.target, self.view, self.options, self.kinds = target, view, options, target.tensors
        self.findings = Findings(options.skip)
        self.reads = Reads(view, lambda: target.accelerator)
        self.exposure = Exposure()
        self.steps: list[Step] = []
        self.last_steps: list[Step] = []
        self.collectives = Collectives()
        self.tensors = LiveTensors(target, view, self.findings, self.reads, self.steps)
        self.renaming = Renaming({})
        self.reviver = Reviver(target.frameworks, self.findings.unfit.append, self.findings.problems.append)
        self.group_order: dict[int, tuple[list[int], int]] = {}  # see fill.optimizers.schedulers

    def discard(self) -> None:
        """Frees its tensors now. Its steps refer back to it, and training stacks turn the garbage collector off."""
        self.reads.close()
        self.view.checkpoint.forget_contents()
        self.steps.clear()
        self.last_steps.clear()
        vars(self).clear()

    def role_at(self, path: Path) -> Role | None:
        return self.view.roles.get(self.renaming.origin(path))

    def keys_of_others(self, path: Path) -> dict[Any, str]:
        """Those of a saved branch that only other ranks had, each with the kind of its copies."""
        others = self.view.keys_of_others
        return others.get(self.renaming.origin(path), {}) if others else {}

    def without_others(self, saved: Tree, path: Path) -> Tree:
        """The subtree as this rank had it."""
        if not is_branch(saved) or not self.view.differs_within(self.renaming.origin(path)):
            return saved
        others = self.keys_of_others(path)
        kept = [(key, self.without_others(item, (*path, key))) for key, item in branches(saved) if key not in others]
        return with_branches(saved, kept)

    def report(self, is_to_be_checked: bool = False) -> Prepared:
        findings = self.findings
        return Prepared(
            problems=findings.problems[: LISTED_PROBLEMS + 1],
            unfit=findings.unfit,
            unexpected=findings.unexpected,
            unmatched=findings.unmatched,
            base_sums=findings.base_sums,
            unused_skips=sorted(findings.unused_skips),
            collectives=self.collectives.offers,
            split_otherwise=sorted(self.view.split_otherwise),
            is_to_be_checked=is_to_be_checked,
            risk=int(self.exposure.risk),
        )
