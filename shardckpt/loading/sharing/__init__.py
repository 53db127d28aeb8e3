"""Reads each byte once, where several ranks need it from a bucket or a network mount.

Each rank says what it `needs`, and the first finds the circles of ranks that need the same. Each of those reads and
checks a share, straight into its own tensors. Only once all have reported that does the `relay` pass the shares around.
"""
