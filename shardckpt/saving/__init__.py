"""From live state to a committed checkpoint.

1. `rank_state` captures what this rank has. It copies no tensor.
2. `plan` compares the ranks' copies, and gives each box to one writer. The result is a `draft`.
3. `commit` writes the draft to one of the `places`, and then the manifest, in which `divergence` notes NaN and Inf.
   `background` does that on a thread, from a snapshot.

The ranks talk through `Team.exchange`: each sends a typed report, the first rank decides, and all get its answer. One
process is a team of one. A plan holds no tensor or address, and is used again while every tensor has the same path and
form and the same copies differ. A repeated save then takes two exchanges: one to compare and begin, and one to commit.

A save stores whatever the ranks have, so that the same ranks can get back exactly that. It keeps no tensor alive from
one call to the next, and never changes the manifest, indexes or shards of a committed checkpoint.
"""
