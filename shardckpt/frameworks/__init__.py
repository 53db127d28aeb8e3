"""One module or package for each framework, with every use of its private attributes.

Each implements the protocols of `state.framework`, and of `saving.hooks` and `loading.hooks` where it needs them.
`built_in` lists them all, and imports none of their libraries: where the program has not, no object of one can be in a
target. `dcp` is not on that list. It shows a saved tree in the terms of torch.distributed.checkpoint.
"""
