"""Describes a checkpoint's tree without reading a tensor."""

import reprlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from shardckpt.api.session import current_session
from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.cli import display
from shardckpt.conversion.verify import is_run
from shardckpt.format.copies import INTERCHANGEABLE
from shardckpt.format.trees import CONTAINERS, children, distinct_tensors, lookup, replaced, with_records_opened
from shardckpt.format.values import PACKED, PER_RANK, Path, Tagged, TensorLeaf
from shardckpt.run.folders import Committed
from shardckpt.run.selectors import Selector, again_if_pruned, one_checkpoint
from shardckpt.run.trainer.output import means_its_model, run_at
from shardckpt.run.trainer.stock import Stock
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location
from shardckpt.text import byte_size, dotted


class _Facts(NamedTuple):
    path: object
    kind: str
    step: int | None
    ranks: int
    partial: str | None


def _open(location: Location, step: Selector, picked: list[Committed]) -> OpenCheckpoint | Location:
    """Our checkpoint, or the place of a foreign one."""
    if not is_run(location) or means_its_model(run := run_at(location), step):
        return location
    picked.append(folder := one_checkpoint(run, step))
    return folder.location if isinstance(folder, Stock) else folder.open(current_session().workspace)


def describe(location: Location, step: Selector) -> dict[str, Any]:
    with explaining(f"inspect {location}"):
        tree, facts = _tree_and_facts(again_if_pruned(partial(_open, location, step)))
    tensors = distinct_tensors(tree)
    return {
        **facts._asdict(),
        "tensors": len(tensors),
        "bytes": sum(tensor.nbytes for tensor in tensors),
        "entries": list(_entries(tree, (), {})),
    }


def _tree_and_facts(opened: OpenCheckpoint | Location) -> tuple[Any, _Facts]:
    if isinstance(opened, OpenCheckpoint):
        step, partial_kind = opened.manifest.step, opened.manifest.partial
        tree = with_records_opened(_with_copies_marked(opened), opened.roles)
        return tree, _Facts(opened.folder.public, "shardckpt checkpoint", step, opened.ranks, partial_kind)
    from shardckpt.conversion.readers.detect import open_source  # imports torch

    source = open_source(opened)
    return source.tree, _Facts(opened.public, source.kind, source.step, 1, source.problem or source.partial)


def _with_copies_marked(checkpoint: OpenCheckpoint) -> Any:
    """No rank's value is shown where it could not stand for the others'."""
    own = (path for path, each in checkpoint.copies.items() if each.differ and each.kind not in INTERCHANGEABLE)
    return replaced(checkpoint.tree, dict.fromkeys(own, PER_RANK))


def _entries(node: Any, path: Path, seen: dict[int, str]) -> Iterator[dict[str, Any]]:
    entry: dict[str, Any] = {"key": dotted(path), "path": [key if type(key) is str else _short(key) for key in path]}
    if isinstance(node, TensorLeaf):
        tie = {"tied_to": seen[id(node)]} if id(node) in seen else {}
        seen.setdefault(id(node), entry["key"])
        yield {**entry, "dtype": node.dtype, "shape": node.shape, "bytes": node.nbytes, **tie}
    elif _takes_several_lines(node):
        for key, child in children(node):
            yield from _entries(child, (*path, key), seen)
    else:
        yield {**entry, "value": _short(node)}


def _takes_several_lines(node: Any) -> bool:
    if type(node) not in CONTAINERS or not node:
        return False
    return isinstance(node, dict) or any(type(item) in CONTAINERS or isinstance(item, TensorLeaf) for item in node)


def _short(value: Any) -> str:
    if type(value) is not Tagged:
        return "<a very large integer>" if type(value) is int and value.bit_length() > 4096 else reprlib.repr(value)
    if value.kind == PACKED:
        return f"<{byte_size(value.value.nbytes)} of plain data>"
    if value.kind == "object":
        return f"<{lookup(value.value, ('type_name',))}, kept as data>"
    if value.kind in ("dtype", "device", "size", "path"):
        return f"<{value.kind} {_short(value.value)}>"
    return f"<{value.kind}>"


def show(description: dict[str, Any]) -> None:
    step = "no step" if description["step"] is None else f"step {description['step']}"
    ranks = f", {description['ranks']} ranks" if description["ranks"] > 1 else ""
    partial = f", partial ({description['partial']})" if description["partial"] else ""
    size = f"{description['tensors']:,} tensors, {byte_size(description['bytes'])}"
    display.say(f"{description['path']}: {description['kind']}, {step}{ranks}, {size}{partial}")
    rows: list[tuple[str, ...]] = []
    above: list[str] = []
    for entry in description["entries"]:
        *parents, name = entry["path"] or [""]
        for depth, parent in enumerate(parents):
            if above[: depth + 1] != parents[: depth + 1]:
                rows.append(("  " * depth + parent, ""))
        above = parents
        if "value" in entry:
            text = entry["value"]
        else:
            size = f"tied to {entry['tied_to']}" if "tied_to" in entry else byte_size(entry["bytes"])
            text = f"{entry['dtype']:<9} {list(entry['shape'])!s:<18} {size}"
        rows.append(("  " * len(parents) + name, text))
    display.table(rows)
