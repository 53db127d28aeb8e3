"""How the commands show their results to a person."""

import shardckpt
from shardckpt.cli import display
from shardckpt.cli.display import say
from shardckpt.format.names import parse_folder
from shardckpt.run.folders import path_below
from shardckpt.run.usage import usage_of
from shardckpt.storage.location import locate
from shardckpt.text import byte_size, some_of


def show_checkpoints(found: list["shardckpt.Checkpoint"], run: str | None) -> None:
    """By their names below `run`, or else by their whole paths."""
    rows: list[tuple[object, ...]] = [
        ("FOLDER", "STEP", "STATUS", "SIZE", "FREES", "RANKS", "SAVED", "METRICS", "NOTES")
    ]
    usage = usage_of(found)
    for each, freed in zip(found, usage.freed, strict=True):
        saved = each.created and each.created.astimezone().strftime("%Y-%m-%d %H:%M:%S")
        problem = None if each.status == "part" else each.problem
        marks = (each.partial, "NaN" * each.nan, "unequal copies" * bool(each.unequal), each.part, problem)
        notes = "; ".join(filter(None, (*(f"pin: {pin}" for pin in each.pins), *marks)))
        metrics = " ".join(f"{name}={value:.6g}" for name, value in each.metrics.items())
        name = each.path if run is None else path_below(locate(run), locate(each.path)) or locate(run).name
        sizes = byte_size(each.size), byte_size(freed)
        rows.append((name, each.step, each.status, *sizes, each.ranks, saved, metrics, notes))
    has_metrics = any(each.metrics for each in found)
    display.table([row if has_metrics else (*row[:-2], row[-1]) for row in rows])
    say(f"On disk: {byte_size(usage.total)}")


def show_findings(result: "shardckpt.VerifyResult") -> None:
    parts = dict(result.parts)
    for checked in result.checked:
        has_checksums = result.checksums or parse_folder(locate(checked).name)  # ours, among the stock Trainer's
        sound = "ok" if has_checksums else "complete (this format has no checksums, so changed values would not show)"
        findings = [finding for finding in result.findings if finding.path == checked]
        part = f" (this is {parts[checked]}, and the others are on other machines)" if checked in parts else ""
        say(f"{checked}: {'DAMAGED' if findings else sound}{part}")
        for finding in findings:
            say(f"  {finding.problem}")
            if finding.tensors:
                say(f"    It costs {some_of(finding.tensors, 20)}.")


def show_conversion(result: "shardckpt.ConvertResult") -> None:
    say(f"Wrote {result.path} ({_sizes(result.bytes_written, result.bytes_reused)}) from a {result.source}.")
    if result.left_out:
        say(f"Left out: {some_of(result.left_out, 20)}.")
    for heading, names in (("Kept as inert data", result.objects), ("PARTIAL RESULT. Lost", result.lost)):
        if names:
            say(f"{heading}:")
        for name in names:
            say(f"  {name}")


def show_copies(results: list["shardckpt.SaveResult"], problems: list[str]) -> None:
    for result in results:
        say(f"Copied to {result.path} ({_sizes(result.bytes_written, result.bytes_reused)}).")
    for problem in problems:
        say(f"NOT COPIED: {problem}")


def _sizes(written: int, reused: int) -> str:
    return f"{byte_size(written)} written, {byte_size(reused)} already there" if reused else byte_size(written)
