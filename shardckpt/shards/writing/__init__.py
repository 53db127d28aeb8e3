"""From tensors to shards.

1. `packing` lays boxes out in shards, always in the same way, so unchanged tensors give an unchanged shard.
2. `binding` gives each shard one of the `sources` of its bytes: the `live` tensors, or `gpu_shards` with their
   `downloads`. A background save puts a `snapshot` in their place.
3. `writer` has each one hashed, scanned (`non_finite`) and perhaps compressed (`compression`).
4. `folder_store` links an equal file, or writes a new one. It never writes over a file, which may be a hard link.

`digests` lets ranks compare their copies of a tensor before any of this.
"""
