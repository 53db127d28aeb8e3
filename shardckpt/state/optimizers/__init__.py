"""Optimizers, whose state is stored by the names of their parameters.

`kinds` has the protocol. A `usual` optimizer has state for each parameter, and a `flat` one steps masters that each
hold stretches of several.
"""
