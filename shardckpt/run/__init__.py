"""A run's folders: what is in them, who may write or delete them, and which checkpoints stay. No torch.

`scanning` and `listing` find the folders, in the order of their manifests' sequence numbers. Whoever writes or deletes
one first takes a claim on it (`claims`). `retention` says which checkpoints stay, and `pruning` deletes the others.
"""
