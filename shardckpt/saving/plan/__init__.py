"""Decides what is stored once, what is a rank's own, and who writes which box.

The ranks that hold the same box under the same path are its holders. Every save compares all of every holder's copy.
Equal copies are written once, with the work spread over the holders. Of unequal ones, the first holder's is the shared
one, and each other is stored in the index of the lowest rank that has it.

| Step | Where |
|---|---|
| Each rank parts its tree into a structure, tensors and plain values | `outline` |
| The first rank merges the structures | `merging` |
| It says what to digest, and finds which copies differ | `comparison` |
| It numbers the tensors, and picks the writers | `assignment` |
| Each rank packs its boxes into shards | `plan` |

`planning` has the exchanges. While the structure stays and the same copies differ, the last plan is used again.
"""
