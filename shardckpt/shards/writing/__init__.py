"""From tensors to shards.

`packing` lays boxes out in shards, always in the same way. `binding` gives each shard a source of its bytes: the live
tensors, a GPU, or a snapshot. `writer` hashes each one, and links an equal file or writes a new one.
"""
