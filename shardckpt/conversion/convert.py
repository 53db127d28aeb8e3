"""convert: open a source, pick, merge and cast what is asked for, check it, and write it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path as FilePath
from typing import Any

from shardckpt.api.session import current_session, session_after_saves_to
from shardckpt.conversion import peft_adapter
from shardckpt.conversion.edits import lora_merge
from shardckpt.conversion.edits.weights import cast_weights, named_weights, weights_of
from shardckpt.conversion.readers.damage import damage_in
from shardckpt.conversion.readers.detect import CHECKPOINT, open_source
from shardckpt.conversion.readers.small_files import read_json
from shardckpt.conversion.source import Source
from shardckpt.conversion.writers.huggingface import model_files
from shardckpt.conversion.writers.output import Files, Output, publish
from shardckpt.conversion.writers.peft import adapter_files
from shardckpt.conversion.writers.pt import write_pt
from shardckpt.conversion.writers.safetensors import safetensors_file
from shardckpt.errors import DamagedError, UsageError
from shardckpt.format.boxes import whole
from shardckpt.format.manifest import REPLICA, SALVAGED, TRAINABLE_ONLY
from shardckpt.format.values import ABSENT, Path, Tagged, TensorLeaf, leaves, lookup, map_leaves, tensors_in, without
from shardckpt.loading.selection import Key, select
from shardckpt.run.folders import Committed
from shardckpt.run.listing import Run
from shardckpt.run.numbers import step_number
from shardckpt.run.selectors import again_if_pruned, selector
from shardckpt.saving.description import RankState
from shardckpt.saving.options import WriteOptions
from shardckpt.saving.planning import Planning
from shardckpt.saving.transaction import SaveResult
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, PathLike, locate
from shardckpt.stream.binding import Binder
from shardckpt.stream.tensors import Form, Held, Pace, Sharing
from shardckpt.stream.workers import ProgressCallback
from shardckpt.text import dotted, log, some_of

FORMATS = ("run", "pt", "state-dict", "safetensors", "hf", "peft")
_BY_SUFFIX = {".pt": "pt", ".pth": "pt", ".bin": "pt", ".ckpt": "pt", ".safetensors": "safetensors"}


@dataclass(frozen=True)
class ConvertResult:
    """`objects` were kept as inert data, `lost` could not be salvaged, and `left_out` has no place in the format."""

    path: FilePath | str
    source: str
    to: str
    step: int | None
    bytes_written: int
    bytes_reused: int
    objects: tuple[str, ...]
    lost: tuple[str, ...]
    left_out: tuple[str, ...]


def convert(
    src: PathLike,
    dst: PathLike,
    *,
    to: str | None = None,
    step: int | str | None = None,
    only: Iterable[Key] | None = None,
    dtype: Any = None,
    merge_lora: bool = False,
    base: PathLike | None = None,
    adapter: str | None = None,
    config: PathLike | None = None,
    salvage: bool = False,
    compress: bool = False,
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> ConvertResult:
    """Converts a run or a foreign checkpoint. `step` chooses among a run's checkpoints, or numbers a foreign one."""
    origin, destination, step = locate(src), locate(dst), selector(step)
    named_as_folder = str(dst).endswith(("/", "\\"))
    to = to or ("run" if named_as_folder else _BY_SUFFIX.get(FilePath(destination.name).suffix.lower(), "run"))
    _check_options(to, compress, merge_lora, base, adapter)
    keys = None if only is None else [only] if isinstance(only, str) else list(only)

    def convert_one(picked: list[Committed]) -> ConvertResult:
        _check_destination(origin, destination, to, force)
        source = open_source(origin, step, picked)
        if source.kind != CHECKPOINT and step is not None:
            source.step = step_number(step)
        if config is not None:
            _add_config(source, locate(config))
        cast_to = None
        if dtype is not None:
            cast_to = cast_weights(source, dtype)
        if merge_lora:
            _merge(source, adapter, None if base is None else locate(base), cast_to)
        source.tree = select(source.tree, keys, origin)
        is_selection = only is not None and to not in ("hf", "peft")  # a model's folder never holds more than the model
        left_out = [] if to in ("run", "pt") else _keep_only_weights(source, is_selection)
        lost = _check(source, salvage, progress)
        if to == "run":
            options = WriteOptions(destination, metrics=source.metrics, compress=compress, progress=progress)
            result = _write_run(source, options)
            path, written, reused = result.path, result.bytes_written, result.bytes_reused
        else:
            folder, files = _files(source, destination, to, adapter, cast_to)
            path, written, reused = destination.public, publish(folder, files, force, progress), 0
        objects = [f"{dotted(at)}: {lookup(x.value, ('type_name',))}" for at, x in leaves(source.tree) if _is_object(x)]
        return ConvertResult(
            path, source.kind, to, source.step, written, reused, tuple(objects), tuple(lost), tuple(left_out)
        )

    session_after_saves_to(origin, destination)
    with explaining(f"convert {origin} to {destination}"):
        return again_if_pruned(convert_one)


def _is_object(leaf: Any) -> bool:
    return type(leaf) is Tagged and leaf.kind == "object"


def _check_options(to: str, compress: bool, merge_lora: bool, base: object, adapter: object) -> None:
    if to not in FORMATS:
        raise UsageError(f"--to is one of {', '.join(FORMATS)}, not {to!r}.")
    for wrong, message in (
        (compress and to != "run", "--compress applies only to a run."),
        (merge_lora and to == "peft", "--merge-lora leaves no adapter to export. Use --to hf."),
        (base is not None and not merge_lora, "--base applies only with --merge-lora."),
        (
            adapter is not None and not merge_lora and to != "peft",
            "--adapter applies only with --to peft or --merge-lora.",
        ),
    ):
        if wrong:
            raise UsageError(message)


def _check_destination(origin: Location, destination: Location, to: str, force: bool) -> None:
    entry = destination.stat()
    if entry and to in ("run", "hf", "peft") and not entry.is_folder:
        raise UsageError(f"{destination} is a file, and the output is a folder. Choose another name.")
    if entry and not entry.is_folder and not force:
        raise UsageError(f"{destination} exists. Pass --force to replace it.")
    if entry and to == "run" and not force and ((run := Run(destination)).committed or run.without_manifest):
        raise UsageError(f"{destination} already holds a run. Pass --force to add to it as its newest checkpoint.")
    if origin == destination and to != "run" and entry and entry.is_folder:
        raise UsageError(f"{destination} is the source itself. Choose another folder.")


def _add_config(source: Source, file: Location) -> None:
    config, details = read_json(file), source.details(weights_of(source)[0])
    if "peft_type" in config:
        details["adapters"] = {peft_adapter.DEFAULT: json.dumps(config)}
    else:
        details["config"] = json.dumps(config)


def _merge(source: Source, adapter: str | None, base_location: Location | None, dtype: str | None) -> None:
    path, weights = weights_of(source)
    details, base_weights = source.details(path), None
    if base_location:
        base = open_source(base_location)
        base_path, base_weights = weights_of(base)
        lora_merge.check_base(source, base_weights)
        if dtype:
            cast_weights(base, dtype)
            base_weights = weights_of(base)[1]
        details.update({**base.details(base_path), **details})
    elif source.partial == TRAINABLE_ONLY:
        raise UsageError("The source holds the adapter without its base model. Pass the base's folder with --base.")
    # The optimizer's state is the adapter's, which is gone.
    source.tree = {"model": lora_merge.merged(weights, details, adapter, base_weights)}
    source.roles, source.partial = {}, source.partial if source.partial == SALVAGED else None
    source.details(("model",)).update(
        {key: details[key] for key in ("config", "generation_config", "untied") if key in details}
    )


def _keep_only_weights(source: Source, picked: bool) -> list[str]:
    path, weights, left_out = named_weights(source, picked)
    source.tree, source.roles = weights, {(): source.roles[path]} if path in source.roles else {}
    return left_out


def _check(source: Source, salvage: bool, progress: ProgressCallback | None) -> list[str]:
    """Damaged data must never get a fresh digest. Returns the names of what a salvage had to drop."""
    tensors = list(tensors_in(source.tree))
    damage = damage_in(tensors, progress)
    lost = list(dict.fromkeys(path for paths in damage.values() for path in paths))
    if not damage and not source.problem:
        return []
    problem = source.problem or next(iter(damage))
    if lost and len(lost) >= len(dict(tensors)):
        raise DamagedError(f"{problem} No tensor in it is whole.")
    if not salvage:
        cost = f" It costs {some_of(map(dotted, lost), 5)}." if lost else ""
        raise DamagedError(f"{problem}{cost} Pass --salvage to recover every whole tensor.")
    source.tree, source.partial = without(source.tree, lost), SALVAGED
    log.warning("%s Salvaged all but %d of its %d tensors.", problem, len(lost), len(tensors))
    return list(map(dotted, lost))


def _write_run(source: Source, options: WriteOptions) -> SaveResult:
    held: dict[int, Held] = {}

    def hold(leaf: Any, _: Path) -> Any:
        if isinstance(leaf, TensorLeaf) and id(leaf) not in held:
            boxes = (whole(leaf.shape),) if leaf.nbytes else ()
            held[id(leaf)] = Held(
                Form(leaf.dtype, leaf.shape, boxes, Sharing.REPLICATED, Pace.ANY_TIME), (leaf,) * len(boxes)
            )
        return held.get(id(leaf), leaf)

    roles = {
        path: role
        for path, role in source.roles.items()
        if role.kind != REPLICA and lookup(source.tree, path) is not ABSENT
    }
    state = RankState(map_leaves(source.tree, hold), roles, source.partial, {}, None)
    with current_session().transaction_aside(source.step, options) as transaction:
        planning = Planning(
            transaction.team, source.step, options.compress, Binder(transaction.workspace, may_skip=False)
        )
        return transaction.run(planning.draft_once(state))


def _files(
    source: Source, destination: Location, to: str, adapter: str | None, dtype: str | None
) -> tuple[Location, Files]:
    if to == "hf":
        if source.partial:
            raise UsageError(
                f"The source is only part of a model ({source.partial}). Use --to peft, --merge-lora or a .pt."
            )
        return destination, model_files(source.tree, source.details(()), dtype)
    if to == "peft":
        return destination, adapter_files(source.tree, source.details(()), adapter)
    if to == "safetensors":
        return destination.parent, {destination.name: safetensors_file(source.tree)}
    size = sum(tensor.nbytes for tensor in {id(tensor): tensor for _, tensor in tensors_in(source.tree)}.values())
    return destination.parent, {destination.name: Output(size, partial(write_pt, source))}
