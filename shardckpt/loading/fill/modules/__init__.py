"""Loads modules.

1. `names` gives the saved entries the names that the module has now, and finds the submodules with load hooks.
2. `entries` reads each straight into its tensor, where that is all that load_state_dict would do.
3. Any other value is read into a new one, by `staging`.
4. Once the reads are done, `giving` calls load_state_dict with those. A module that has neither staged values nor load
   hooks does without that call.

The result is that of load_state_dict on the saved values. A hook that may change values is never shown a tensor that
is filled already.
"""
