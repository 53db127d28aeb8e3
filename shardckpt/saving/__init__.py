"""From live state to a committed checkpoint.

1. `rank_state` captures what this rank has. It copies no tensor.
2. `plan` compares the ranks' copies, and gives each box to one writer. The result is a `Draft`.
3. `commit` writes the draft, and then the manifest. `background` does that on a thread, from a snapshot.

A save stores whatever the ranks have, so that the same ranks can get back exactly that. It remembers nothing from one
call to the next but its plan, and changes no checkpoint that is committed.
"""
