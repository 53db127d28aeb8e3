"""shardckpt as the storage of torch.distributed.checkpoint (DCP).

A whole save runs inside the `writer`'s `write_data`. `items` turns DCP's plan into this rank's state, where `plain`
tells which values need no pickle, and `nesting` puts the flat entries back into a tree.

The `reader` shows DCP an `outline` in which each tensor is one box, so DCP's plan holds for any checkpoint with the
same keys and shapes. A whole load then runs inside `read_data`: `following` obeys the first rank, and `reads` and
`batches` fill the planner's tensors. `whole_values` is for values that have to load without a template.

DCP does not tell its storage which ranks take part, so `members` sends that along in the plans. Every further round
goes through the store.
"""

from shardckpt.integrations.dcp.reader import Reader
from shardckpt.integrations.dcp.writer import Writer

__all__ = ["Reader", "Writer"]
