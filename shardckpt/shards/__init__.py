"""Moves bytes between tensors and shards.

`writing` packs boxes into shards and stores them, and `reading` fills tensors from ranges of them. A `locator` says
where each shard is. `lazy` reads any tensor that is not in memory, whether it is stored or computed, and `joint` has
those that are computed together. No read returns before every byte of it has matched its digest.
"""
