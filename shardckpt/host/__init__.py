"""Host memory and threads, which reading and writing share.

`buffers` lends page-aligned slots, `workers` runs work on a few threads, and `machine` says how many this process may
take. No thread outlives the call that started it, even after Ctrl-C. Only `tensors` needs torch.
"""
