"""The bytes of a checkpoint, as spec/format.md defines them. No file operations and no torch.

A `manifest` has the tree (`values`, `trees`), each tensor's `boxes`, and the `copies`. It names an `index` for each
rank, which has the `digests` of that rank's shards. A `shard` is a safetensors file, unless it is compressed by
`planes`, and large plain data goes there too (`bulk`). Two notes may lie next to them: the table of the files `beside`
the checkpoint, and a machine's share of the shards (`parts`). All but the shards are sealed in an `envelope`, and
`names` builds and parses every file name.

Whatever is parsed here is checked, and held to the `limits`.
"""
