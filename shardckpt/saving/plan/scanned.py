"""What the scan of a rank's shards has found, in the terms of its tree."""

import re
from collections.abc import Collection, Iterable

from shardckpt.format.manifest import Use
from shardckpt.format.trees import tensors_in
from shardckpt.format.values import Tree
from shardckpt.shards.writing.non_finite import NonFinite
from shardckpt.shards.writing.packing import ShardLayout
from shardckpt.text import dotted

_OWN_ENDING = re.compile(r"@rank\d+$")
_SCALE_ENDING = ".absmax"


def packed_codes(tree: Tree) -> frozenset[str]:
    """bitsandbytes may keep 4-bit codes in a floating dtype, as FSDP needs. Many of them look like NaN."""
    scales = (path for path, _ in tensors_in(tree) if path and str(path[-1]).endswith(_SCALE_ENDING))
    return frozenset(dotted(path).removesuffix(_SCALE_ENDING) for path in scales)


def non_finite_in(
    layouts: Iterable[ShardLayout], codes: Collection[str], optimizer_states: tuple[str, ...] = ()
) -> list[NonFinite]:
    """`optimizer_states` are the beginnings of the names in optimizers' state dicts, whose tensors look like any."""
    found: dict[NonFinite, None] = {}
    for layout in layouts:
        for name, use, has_nan in layout.non_finite:
            name = _OWN_ENDING.sub("", name)
            use = int(Use.OPTIMIZER_STATE) if name.startswith(optimizer_states) else use
            found[NonFinite(name, use, has_nan)] = None
    return [each for each in found if each.name not in codes]
