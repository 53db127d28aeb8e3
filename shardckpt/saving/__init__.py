"""From live state to a committed checkpoint.

1. `rank_state` captures what this rank has. It copies no tensor.
2. `plan` compares the ranks' copies, and gives each box to one writer. The result is a `draft`.
3. `commit` writes the draft to one of the `places`, and then the manifest, in which `divergence` notes NaN and Inf.
   `background` does that on a thread, from a snapshot.

A save stores whatever the ranks have, so that the same ranks can get back exactly that. It keeps no tensor alive from
one call to the next, and never changes the manifest, indexes or shards of a committed checkpoint.
"""
