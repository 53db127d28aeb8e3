"""Host memory and threads, which reading and writing share.

`buffers` lends page-aligned slots, `trust` knows which files may be linked unread, and `workspace` keeps both between
calls. `workers` runs work on a few `threads`, `fan_out` does so for small storage calls, and `machine` says how many
this process may take. `interpreter` keeps the GIL and the garbage collector out of their way.

No worker outlives the call that started it, even after Ctrl-C. Only `tensors` and `casts` need torch.
"""
