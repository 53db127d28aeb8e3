"""convert: open a source, pick, merge and cast what is asked for, check it, and write it."""

import json
from collections.abc import Iterable
from typing import Any

from shardckpt.api.session import session_after_saves_to
from shardckpt.conversion import peft_adapter
from shardckpt.conversion.destination import ConvertResult, Destination
from shardckpt.conversion.edits import lora_merge
from shardckpt.conversion.edits.weights import cast_weights, weights_of
from shardckpt.conversion.readers.detect import open_source
from shardckpt.conversion.readers.small_files import read_json
from shardckpt.conversion.source import Source
from shardckpt.errors import UsageError
from shardckpt.format.manifest import SALVAGED, TRAINABLE_ONLY
from shardckpt.loading.selection import Key, select
from shardckpt.run.folders import Committed
from shardckpt.run.numbers import step_number
from shardckpt.run.selectors import again_if_pruned, selector
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, PathLike, locate
from shardckpt.stream.workers import ProgressCallback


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
    check_space: bool = True,
    progress: ProgressCallback | None = None,
) -> ConvertResult:
    """Converts a run or a foreign checkpoint. `step` chooses among a run's checkpoints, or numbers a foreign one."""
    origin, step = locate(src), selector(step)
    destination = Destination.of(dst, to, compress, force, progress, check_space)
    _check_options(destination.format, merge_lora, base, adapter)
    keys = None if only is None else [only] if isinstance(only, str) else list(only)

    def convert_one(picked: list[Committed]) -> ConvertResult:
        destination.check_is_free(origin)
        source = open_source(origin, step, picked)
        if not picked and step is not None:
            source.step = step_number(step)
        if config is not None:
            add_config(source, locate(config))
        cast_to = None
        if dtype is not None:
            cast_to = cast_weights(source, dtype)
        if merge_lora:
            _merge(source, adapter, None if base is None else locate(base), cast_to)
        source.tree = select(source.tree, keys, origin)
        return destination.write(source, is_selection=only is not None, salvage=salvage, adapter=adapter, dtype=cast_to)

    session_after_saves_to(origin, destination.location)
    with explaining(f"convert {origin} to {destination.location}"):
        return again_if_pruned(convert_one)


def _check_options(to: str, merge_lora: bool, base: object, adapter: object) -> None:
    for wrong, message in (
        (merge_lora and to == "peft", "--merge-lora leaves no adapter to export. Use --to hf."),
        (base is not None and not merge_lora, "--base applies only with --merge-lora."),
        (
            adapter is not None and not merge_lora and to != "peft",
            "--adapter applies only with --to peft or --merge-lora.",
        ),
    ):
        if wrong:
            raise UsageError(message)


def add_config(source: Source, file: Location) -> None:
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
