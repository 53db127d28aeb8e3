"""From shards to tensors.

A `stored` tensor knows its pieces. `scatter` turns requests for boxes into spans of shards, and `ranges` groups those
into tasks of whole chunks. `reader` runs the tasks and checks each chunk, with `in_place` where the bytes can go
straight to their addresses. `kept` holds shards between two readings, and `mending` takes a damaged chunk from the
tensor that it was to fill.

A tensor may be written before its chunk has matched, so its values count only once the read has returned.
"""
