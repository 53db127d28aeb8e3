"""Loads optimizers.

`pairing` matches parameters and groups with the saved ones. A `usual` optimizer gets `state` for each parameter, and a
`flat` one stretches of its masters. `partitions` is for state that only the rank which had it can use.
"""
