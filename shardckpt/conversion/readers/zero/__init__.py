"""Reads a DeepSpeed checkpoint folder into the tree that saving the live engine would give.

`folder` has the steps, and `files` finds the files of a tag. Each model-parallel rank becomes a `part`, in which
`optimizers` and `partitions` cut the flat tensors of its data-parallel ranks into parameters. `layers` and `experts`
add what has files of its own, and `fp8` and `zenflow` undo what those options change. Last, `merging` makes one model
of the parts, and joins their `slices` where the files say how.

What the files do not explain is kept apart: a slice or an unequal copy keeps the name of its part, and optimizer state
that belongs to no one parameter stays by rank.
"""

from shardckpt.conversion.readers.zero.files import is_tag_folder
from shardckpt.conversion.readers.zero.folder import read_zero

__all__ = ["is_tag_folder", "read_zero"]
