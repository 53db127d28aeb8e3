"""The bytes of a checkpoint, as spec/format.md defines them. No file operations and no torch."""
