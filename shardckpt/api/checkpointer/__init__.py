"""A whole run's checkpointing behind one call a step.

A save that is due by its step needs no agreement. For one that is due by the clock or a signal, the `alarm` rings on
one rank, and the `agreement` finds a step at which all can save. The `checkpointer` saves only inside `step()`, where
the caller says that the state is whole. It hands that to `saves`, or with a local tier to `two_tiers`, whose `uploads`
never touch the live state.
"""
