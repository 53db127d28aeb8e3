"""Moves bytes between tensors and shards."""
