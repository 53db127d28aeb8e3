"""Live objects as a tree, and the protocols through which frameworks take part.

A `Target` finds the modules, optimizers and engines in what the caller passed, in dicts, lists and records alike. It
shows each module as a `ModuleView`, under names that are free of wrappers. A `Capture` turns that into a tree of plain
`values` and views of `tensors`, in which `holding` keeps ties. It copies no tensor and changes no object, but for
`temporary` changes that end with the call. `saved_trees` and `quantized` tell the same things apart in a saved tree.

Nothing here imports a framework, and only `pytorch` uses torch's private attributes. Each framework implements
`framework.Framework`, with a `TensorKind` for its layouts and an `OptimizerKind` for its `optimizers`, and the session
hands the list of them down.
"""
