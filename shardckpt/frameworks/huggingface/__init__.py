"""transformers and PEFT: the `details` that a save records, and the names that weights have in files."""
