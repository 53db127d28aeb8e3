"""CUDA: streams, events, pinning and fingerprints.

`cuda` makes every call to it, so that the tests can put an imitation in its place. Only our own threads queue work on
our streams, and it always follows what training had queued at the call.
"""
