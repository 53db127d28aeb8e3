"""Live tensors: which boxes of which whole tensor each one holds, and who else holds them.

`kinds` answers that for any tensor. It asks the frameworks, reads the `marks` that a program declares by hand, and
looks through `subclasses` that only wrap their elements. Its boxes are always views, which a save reads and a load
fills. `axis_orders` records how optimizer state lies in memory, and `sums` is a digest that is the same for any split.
"""
