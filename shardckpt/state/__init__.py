"""Live objects as a tree, and the protocols through which frameworks take part.

A `Target` finds the modules, optimizers and engines in what the caller passed, in dicts, lists and records alike.
A `Capture` turns that into a tree of plain values and views of tensors. It copies no tensor and changes no object.

Nothing here names a framework. Each one implements `framework.Framework`, with a `TensorKind` for its layouts and an
`OptimizerKind` for its optimizers, and the session hands the list of them down.
"""
