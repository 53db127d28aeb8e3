"""accelerate, and every use of its private attributes.

`framework` is what the core sees. An `accelerator` stands for the entries that its save_state covers, with what its
`hooks` write. `offload` shows the weights of layers that it keeps on the CPU or on a disk.
"""
