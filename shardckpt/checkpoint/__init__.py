"""A committed checkpoint, open for reading.

`opened` parses the manifest and the indexes, and finds the pieces of a box. `view` applies the rule for copies once, so
that every reader sees a plain tree: the one that its rank is to get. `unpacking` puts back the plain data that went
into the shards, and `selection` picks parts of the tree by name. What only checkpoints of earlier releases need is
translated in `older`. Nothing here changes a file.
"""
