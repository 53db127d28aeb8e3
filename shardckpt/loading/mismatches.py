"""Puts the ranks' findings together, and says whether the checkpoint fits the target."""

from shardckpt.errors import MismatchError
from shardckpt.loading.messages import Prepared
from shardckpt.loading.plan.findings import LISTED_PROBLEMS
from shardckpt.state.tensors import sums
from shardckpt.storage.location import Location
from shardckpt.text import shown

TOUCHED = "Part of the target has been overwritten, so do not train on it."
UNTOUCHED = "Nothing was changed."


def require_fit(folder: Location, reports: list[Prepared], strict: bool, touched: bool) -> list[str]:
    """Raises with every mismatch of every rank, or returns those that are let pass."""
    problems = _problems(reports)
    unfit = [problem for report in reports for problem in report.unfit]
    unfit += _unexpected_names(reports)
    unfit += _wrong_bases(reports)
    if not problems and not (strict and unfit):
        return list(dict.fromkeys(unfit))

    listed = list(dict.fromkeys(problems + unfit if strict else problems))
    lines = [f"  {problem}" for problem in listed[:LISTED_PROBLEMS]]
    if len(listed) > LISTED_PROBLEMS:
        lines.append("  and more")
    if problems:
        advice = "Change the target, or leave entries out with skip=."
    else:
        advice = "Pass strict=False to load the rest."
    state = TOUCHED if touched else UNTOUCHED
    raise MismatchError("\n".join((f"{folder} does not fit the target:", *lines, f"{state} {advice}")))


def _problems(reports: list[Prepared]) -> list[str]:
    """The mismatches that even strict=False does not let pass."""
    problems = [problem for report in reports for problem in report.problems]
    # On several ranks, a name may be of something that only one of them has.
    unused = set.intersection(*(set(report.unused_skips) for report in reports))
    problems += [f"{shown([name])}: named in skip=, and not in the target or the checkpoint" for name in sorted(unused)]
    if all(report.unmatched for report in reports):
        problems.append(f"nothing matches. {reports[0].unmatched}")
    return problems


def _unexpected_names(reports: list[Prepared]) -> list[str]:
    """Pipeline stages each take a part, so a name is unexpected only where no rank has a place for it."""
    unclaimed: dict[str, dict[str, None]] = {}
    for report in reports:
        for entry, found in report.unexpected.items():
            unclaimed[entry] = {name: None for name in found if entry not in unclaimed or name in unclaimed[entry]}
    return [f"{name}: not in the target" for found in unclaimed.values() for name in found]


def _wrong_bases(reports: list[Prepared]) -> list[str]:
    """Of each weight that trainable_only left out, the ranks' shares have to add up to the saved digest."""
    shares: dict[tuple[str, int], sums.PartSums] = {}
    for report in reports:
        for name, (digest, part_sums) in report.base_sums.items():
            shares.setdefault((name, digest), []).extend(part_sums)
    return [
        f"{name}: wrong base model: its values are not those that the checkpoint was trained on"
        for (name, digest), part_sums in shares.items()
        if sums.combined(part_sums) != digest
    ]
