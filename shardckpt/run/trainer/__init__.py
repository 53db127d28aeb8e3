"""A Hugging Face Trainer's output folder, in which each `checkpoint-N` is a run of one checkpoint.

`output` shows the whole folder as one run, so that saving, pruning and the commands need no path of their own for it.
The stock Trainer's checkpoints count in it too, and `stock` tells what it can of them from the names of their files.
"""
