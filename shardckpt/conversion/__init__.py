"""Foreign formats, and the commands that take any of them.

One of the `readers` opens a checkpoint as a `Source`: a tree of tensors that are read only on demand. `edits` pick,
cast and merge it, and one of the `writers` streams it out. They meet nowhere else, so any format converts to any.
"""
