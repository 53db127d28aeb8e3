"""The public calls. Each checks its arguments, and hands the work and the session to the layers below.

The `session` is all that a process keeps between calls. `save`, `load` and `read` move state, `runs` and `evaluating`
list and annotate checkpoints, and `checkpointer` and `preemption` serve a training loop. `teams` finds the ranks of a
call, and `one_for_all` lets the first act for them on a NodeLocal.

Every save of live state goes through `saving`, whoever makes it. A process makes one save or load at a time.
"""
