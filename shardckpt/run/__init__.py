"""A run's folders: what is in them, who may write or delete them, and which checkpoints stay. No torch.

| Step | Where |
|---|---|
| Look at one folder, closely or by its manifest alone | `folders`, `glance` |
| Find all of a run, in the order of their sequence numbers | `scanning`, `listing`, `identity`, `tiers` |
| Pick one, or see that the run has not begun | `selectors`, `search`, `divergence`, `fresh` |
| Claim a folder, to write or delete it | `claims`, `owners` |
| Add a note to a checkpoint | `pins`, `readers`, `later_metrics` |
| Say which stay, and delete the others | `retention`, `pruning`, `space` |
| Check every byte, and the files beside it | `verify`, `beside` |

There are no locks. Each side leaves its file and then looks for the other's, so at least one of them sees the other.
Nothing is deleted on the strength of what was only remembered.
"""
