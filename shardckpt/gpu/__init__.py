"""CUDA: streams, events, pinning and fingerprints.

`cuda` makes every call to it, so that the tests can put an imitation in its place. `workspace` has what is kept for
each GPU between calls, and `uploads` the copies of a load. Those of a save are in `shards/writing/downloads.py`.

Only our own threads queue work on our streams, since Ctrl-C can stop the caller's at any line. That work always follows
what training had queued at the call. The threads are in relaxed capture mode, so they break no graph capture.

A shard is gathered on the GPU and sent in one DMA, since one for each tensor fills CUDA's queue. Each host buffer is
pinned by itself at its first use, since one large pin holds the driver's lock and stalls every kernel.
"""
