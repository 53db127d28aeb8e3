"""Reads a DeepSpeed checkpoint folder into the tree that saving the live engine would give."""

from shardckpt.conversion.readers.zero.files import is_tag_folder
from shardckpt.conversion.readers.zero.folder import read_zero

__all__ = ["is_tag_folder", "read_zero"]
