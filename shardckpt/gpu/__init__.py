"""CUDA: streams, events, pinning and fingerprints.

`cuda` makes every call to it, so that the tests can put an imitation in its place. `workspace` has what is kept for
each GPU between calls, and `uploads` the copies of a load. Those of a save are in `shards/writing/downloads.py`.

Only our own threads queue work on our streams, and it always follows what training had queued at the call.
"""
