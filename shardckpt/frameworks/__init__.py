"""One module or package for each framework, with every use of its private attributes.

Each implements the protocols of `state.framework`, and of `saving.hooks` and `loading.hooks` where it needs them.
`built_in` lists them all. None imports its library: where the program has not, no object of it can be in a target.
"""
