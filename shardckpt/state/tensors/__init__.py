"""Live tensors: which boxes of which whole tensor each one holds, and who else holds them.

`kinds` asks the frameworks, and `marks` has what a program declares by hand.
"""
