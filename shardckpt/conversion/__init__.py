"""Foreign formats, and the commands that take any of them.

One of the `readers` opens a checkpoint as a `Source`: a tree of `tensors` that are read only on demand, from `regions`
of files. `edits` pick, cast and merge it, and one of the `writers` streams it out. They meet nowhere else, so any
format converts to any.

| Command | Its steps are in |
|---|---|
| `convert`, `average` | `destination` checks the place and the data, and writes; `omissions` lists what is left out |
| `copy` | `copy_job`, and `copy_together` for a NodeLocal |
| `diff` | `differences` pairs the leaves, and `gaps` compares two tensors |
| `verify`, `prune`, `remove` | The `run` package; they are here to read a stock Trainer's checkpoints too |

Nothing that a foreign file names is imported or run, and damaged data never gets a fresh digest. What is written is as
private as what was read (`privacy`), and is written `once`, however many ranks make the call.
"""
