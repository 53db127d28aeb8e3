"""From shards to tensors.

`scatter` turns requests for boxes into spans of shards, `ranges` groups those into tasks of whole chunks, and `reader`
runs the tasks and checks each chunk.
"""
