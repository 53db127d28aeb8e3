"""What planning a load collects. It changes nothing.

A `LoadPlan` (`plan`) has three results. Its `reads` are data: a saved tensor, a box of it, and where that goes. Its
steps run once all reads have matched their digests, and its `collectives` once all ranks have loaded. Its `findings`
have every mismatch, so that one error can list them all.

`tensors` plans the reads that fill live tensors, with new memory for those on the `meta_device`, and `casts` watches
the ones that change a dtype. `renaming` serves rename=, and `names` the dotted paths of skip=, rename= and resize=.
`undo` keeps what a load is about to overwrite, where the program's own code may refuse its state.
"""
