"""The bytes of a checkpoint, as spec/format.md defines them. No file operations and no torch.

A `manifest` has the tree (`values`, `trees`), each tensor's `boxes`, and the `copies`. It names an `index` for each
rank, which has the digests of that rank's shards. Whatever is parsed here is checked, and held to the `limits`.
"""
