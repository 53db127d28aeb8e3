"""convert: open a source, pick, merge and cast what is asked for, check it, and write it."""

import json
from collections.abc import Iterable
from functools import partial
from typing import Any

from shardckpt.api.session import session_after_saves_to
from shardckpt.arguments import checking
from shardckpt.checkpoint.selection import Key, Keys, keys_from, select
from shardckpt.conversion import peft_adapter
from shardckpt.conversion.destination import ConvertResult, Destination
from shardckpt.conversion.edits.casting import take_masters
from shardckpt.conversion.edits.lora import merge_adapters, picks_an_adapted_model
from shardckpt.conversion.edits.weights import model_path, open_objects
from shardckpt.conversion.once import once_for_the_job
from shardckpt.conversion.privacy import audience_of_sources
from shardckpt.conversion.readers.detect import open_source
from shardckpt.conversion.readers.hub import folder_or_download
from shardckpt.conversion.small_files import read_json
from shardckpt.conversion.source import CONFIG_IS_GIVEN, Source, WantedCopies
from shardckpt.errors import UsageError
from shardckpt.format.copies import KINDS, MARKED, VALUES
from shardckpt.host.interpreter import unhindered
from shardckpt.host.tensors import float_name
from shardckpt.host.workers import ProgressCallback
from shardckpt.run.folders import Committed
from shardckpt.run.numbers import step_number
from shardckpt.run.selectors import again_if_pruned, selector
from shardckpt.state.quantized import tensors_that_keep_their_dtype
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, PathLike, StorageOptions, locate


@checking
def convert(
    src: PathLike,
    dst: PathLike,
    *,
    to: str | None = None,
    step: int | str | None = None,
    rank: int | None = None,
    only: Iterable[Key] | None = None,
    dtype: Any = None,
    merge_lora: bool = False,
    base: PathLike | None = None,
    adapter: str | None = None,
    config: PathLike | None = None,
    salvage: bool = False,
    compress: bool = False,
    force: bool = False,
    check_space: bool = True,
    progress: ProgressCallback | None = None,
    storage_options: StorageOptions = None,
) -> ConvertResult:
    """Converts a run or a foreign checkpoint. `step` chooses among a run's checkpoints, or numbers a foreign one."""
    origin, step = locate(src), selector(step)
    destination = Destination.of(dst, to, compress, force, progress, check_space)
    _check_options(destination.format, merge_lora, base, adapter)
    keys = keys_from(only)
    cast_to = None if dtype is None else float_name(dtype, "--dtype")

    def convert_one(picked: list[Committed]) -> ConvertResult:
        destination.check_is_free(origin)
        source = open_source(origin, step, picked, _wanted_copies(destination, rank, merge_lora))
        if not picked and rank is not None:
            raise UsageError(f"--rank chooses among the ranks of one of shardckpt's checkpoints, and {origin} is none.")
        if not picked and step is not None:
            source.step = step_number(step)
        if merge_lora or not destination.holds_any_tree:
            open_objects(source)
        elif destination.format == "run" and source.for_a_resume:
            source.tree |= source.for_a_resume
        if config is not None:
            add_config(source, locate(config))
        if cast_to:
            take_masters(source, cast_to)
            source.quantized = tensors_that_keep_their_dtype(source.tree) if keys else set()
        to_pick = keys
        if to_pick is not None and merge_lora and picks_an_adapted_model(source, to_pick):
            _pick(source, to_pick, origin)
            to_pick = None
        bases = [] if base is None else [folder_or_download(base)]
        if merge_lora:
            merge_adapters(source, adapter, open_source(bases[0]) if bases else None, cast_to)
        if to_pick is not None:
            _pick(source, to_pick, origin)
        audience = audience_of_sources([origin, *bases], picked)
        return destination.write(
            source, audience, is_selection=only is not None, salvage=salvage, adapter=adapter, dtype=cast_to
        )

    session = session_after_saves_to(origin, destination.location)
    with explaining(f"convert {origin} to {destination.location}"), unhindered():
        wanted = keys and sorted(map(repr, keys.all))  # a set has another order in each process
        options = (
            destination.format,
            rank,
            wanted,
            cast_to,
            merge_lora,
            base,
            adapter,
            config,
            salvage,
            compress,
            force,
        )
        work = partial(again_if_pruned, convert_one)
        return once_for_the_job(session, work, ConvertResult, [origin], step, destination.location, options)


def _pick(source: Source, keys: Keys, origin: Location) -> None:
    """A selection cannot be resumed from, so what only a resume needs goes too."""
    source.tree = select(source.tree, keys, origin)
    source.generators = None
    source.generators_by_rank = list
    source.own_to_ranks = []


def _wanted_copies(destination: Destination, rank: int | None, merge_lora: bool) -> WantedCopies:
    if merge_lora or not destination.holds_any_tree:
        return WantedCopies((), rank)
    if destination.format == "run":
        return WantedCopies(KINDS, rank, is_for_a_run=True)
    return WantedCopies((VALUES, MARKED), rank)


def _check_options(to: str, merge_lora: bool, base: object, adapter: object) -> None:
    if merge_lora and to == "peft":
        raise UsageError("--merge-lora leaves no adapter to export. Use --to hf.")
    if base is not None and not merge_lora:
        raise UsageError("--base applies only with --merge-lora.")
    if adapter is not None and not merge_lora and to != "peft":
        raise UsageError("--adapter applies only with --to peft or --merge-lora.")


def add_config(source: Source, file: Location) -> None:
    config, details = read_json(file), source.details(model_path(source.tree))
    if "peft_type" in config:
        details["adapters"] = {peft_adapter.DEFAULT: json.dumps(config)}
    else:
        details.update({"config": json.dumps(config), CONFIG_IS_GIVEN: True})
