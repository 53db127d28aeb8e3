"""From what the scan of the shards has found to what the manifest says: which tensors have turned."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice

from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.errors import ShardckptError
from shardckpt.format.manifest import TURNED_NAMES, Use
from shardckpt.format.trees import tensors_in
from shardckpt.host.workspace import Workspace
from shardckpt.run.folders import Committed
from shardckpt.saving.draft import Finiteness
from shardckpt.shards.writing.non_finite import NonFinite
from shardckpt.text import dotted

_RECHECKED_BYTES = 256 << 20


def finiteness(
    found: Collection[NonFinite],
    before: Committed | None,
    is_partial: bool,
    accepted: Collection[str],
    workspace: Workspace,
) -> Finiteness:
    """Inf that a tensor has had from the start, as a mask has, does not count. `before` is the run's newest.

    `accepted` have turned in a checkpoint that the program has resumed from by name, which is a new start.
    """
    if not found and not is_partial:
        return Finiteness({}, ())
    uses = {name: use for name, use, _ in found}
    with_nan = {name for name, _, has_nan in found if has_nan}

    from_the_start = only_inf = uses.keys() - with_nan
    with suppress(ShardckptError, OSError):
        if before and before.summary.saved_for:
            from_the_start = set(_from_the_start(uses, before.open(workspace), is_partial))
        elif before:
            from_the_start = only_inf - set(_finite_in(before.open(workspace), only_inf))
    from_the_start |= only_inf.intersection(accepted)

    turned = sorted(with_nan | (uses.keys() - from_the_start), key=lambda name: (-uses[name], name))
    return Finiteness({name: uses[name] for name in islice(turned, TURNED_NAMES)}, tuple(sorted(from_the_start)))


def _from_the_start(uses: dict[str, int], before: OpenCheckpoint, is_partial: bool) -> Iterator[str]:
    manifest = before.manifest
    yield from (name for name in manifest.infinite if name in uses or is_partial)

    # A tensor may be new. Optimizer state is new after the first step, and begins finite.
    unknown = {name for name, use in uses.items() if use != Use.OPTIMIZER_STATE}
    unknown -= {*manifest.infinite, *manifest.turned}
    if unknown and len(manifest.turned) < TURNED_NAMES:
        unknown -= {dotted(path) for path, _ in tensors_in(before.tree)}
        own = tuple(f"{dotted(path)}." for path in before.copies)
        yield from (name for name in unknown if not f"{name}.".startswith(own))


def _finite_in(older: OpenCheckpoint, wanted: Collection[str]) -> Iterator[str]:
    """For a manifest that does not record Inf. One finding shows a divergence, so only the smallest are read."""
    from shardckpt.shards.lazy import read_box  # which imports torch, and a copy does without that

    stored = [(name, tensor) for path, tensor in tensors_in(older.tree) if (name := dotted(path)) in wanted]
    left = _RECHECKED_BYTES
    for name, tensor in sorted(stored, key=lambda each: each[1].nbytes):
        if (left := left - tensor.nbytes) < 0:
            return
        values = read_box(tensor)
        if (values.float() if values.element_size() == 1 else values).isfinite().all():
            yield name
