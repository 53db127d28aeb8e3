"""average: the mean of several checkpoints' weights, in any format that convert writes."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from shardckpt.api.session import session_after_saves_to
from shardckpt.arguments import checking
from shardckpt.conversion.convert import add_config
from shardckpt.conversion.destination import ConvertResult, Destination
from shardckpt.conversion.edits.mean import averaged
from shardckpt.conversion.once import once_for_the_job
from shardckpt.conversion.privacy import audience_of_sources
from shardckpt.conversion.readers.detect import open_intact
from shardckpt.errors import UsageError
from shardckpt.host.interpreter import unhindered
from shardckpt.host.tensors import float_name
from shardckpt.host.workers import ProgressCallback
from shardckpt.run.folders import Committed
from shardckpt.run.selectors import again_if_pruned
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import PathLike, StorageOptions, locate


@checking
def average(
    sources: Iterable[PathLike],
    dst: PathLike,
    *,
    to: str | None = None,
    dtype: Any = None,
    config: PathLike | None = None,
    compress: bool = False,
    force: bool = False,
    check_space: bool = True,
    progress: ProgressCallback | None = None,
    storage_options: StorageOptions = None,
) -> ConvertResult:
    """A run stands for its newest checkpoint. The step, the config and any counters are those of the last source."""
    origins = list(map(locate, sources))
    if len(origins) < 2:
        raise UsageError("average takes two or more sources, and then the destination.")
    destination = Destination.of(dst, to, compress, force, progress, check_space)
    cast_to = None if dtype is None else float_name(dtype, "--dtype")

    def average_once(picked: list[Committed]) -> ConvertResult:
        destination.check_is_free(*origins)
        opened = [(origin, open_intact(origin, picked)) for origin in origins]
        if config is not None:
            add_config(opened[-1][1], locate(config))
        mean = averaged(opened, cast_to, is_for_peft=destination.format == "peft")
        return destination.write(mean, audience_of_sources(origins, picked), dtype=cast_to)

    session = session_after_saves_to(*origins, destination.location)
    with explaining(f"average into {destination.location}"), unhindered():
        options = (destination.format, cast_to, config, compress, force)
        work = partial(again_if_pruned, average_once)
        return once_for_the_job(session, work, ConvertResult, origins, None, destination.location, options)
