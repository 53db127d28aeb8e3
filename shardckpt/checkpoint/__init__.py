"""A committed checkpoint, open for reading.

`opened` parses the manifest and the indexes, and finds the pieces of a box. `view` applies the rule for copies once, so
that every reader sees a plain tree: the one that its rank is to get. `selection` picks parts of that by name. What only
checkpoints of earlier releases need is translated in `older`, and nothing above this package knows of it.
"""
