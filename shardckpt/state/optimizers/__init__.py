"""Optimizers, whose state is stored by the names of their parameters.

`kinds` has the protocol. A `usual` optimizer has state for each parameter, and `places` records any that is not placed
like it. A `flat` one steps `masters` that each hold stretches of several, and `flat_state` cuts its state at those.
Both give a tree of one form, so either loads what the other saved. Only flat state that has no value for each element
stays with the rank that had it.
"""
