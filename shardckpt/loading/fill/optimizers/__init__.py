"""Loads optimizers.

1. `choice` hands each to the planner for its kind: `usual`, `flat` for one that steps masters, or `partitions` for
   state that only the rank which had it can use.
2. `steps` moves the count of steps to where this optimizer looks for it.
3. `pairing` matches parameters and groups with the saved ones, and `families` says whether it can use their state.
4. `state` plans the tensors of a usual optimizer, one parameter at a time. A flat one gets stretches of its masters.

Tensors that the optimizer has already are filled in place where they fit, since a captured CUDA graph holds them by
their address. Where the groups are in another order now, `schedulers` puts a scheduler's lists in that order too.
"""
