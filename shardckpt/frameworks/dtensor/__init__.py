"""DTensor, which FSDP2 and tensor parallelism are built on.

`framework` is what the core sees. `kind` computes a DTensor's boxes and its replicas from its mesh and placements, so
nothing is gathered. `wrapped_optimizers` splits the state of a new optimizer that a target shows only through another
object's state_dict().
"""
