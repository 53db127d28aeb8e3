"""A run's folders: what is in them, who may write or delete them, and which checkpoints stay. No torch."""
