"""A data loader that resumes in the middle of an epoch, on any number of ranks.

1. The ranks agree on a seed (`seeds`).
2. `order` computes each epoch's samples from that seed, and gives this rank its share of each global batch.
3. `batches` makes the batch, and seeds those of the global `generators` that the dataset draws from.
4. `loader` hands it out, and moves its position on.

The position counts the samples that all ranks have handed out, and not those that were prefetched. So the state is a
few integers, the same on every rank. Making a batch leaves the training loop's generators as they were.

`workers` keeps any loader's processes alive through a signal that announces a preemption.
"""
