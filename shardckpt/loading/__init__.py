"""From a run to live objects.

Every rank follows `loader`, and the first rank's `leader` makes the decisions: its `choice` of a checkpoint, whether
that fits, and when all fall back. A load has four parts, and all ranks finish each before any begins the next.

1. Plan. The walk in `match` pairs the saved tree with the target, `fill` says how each kind of thing takes its part,
   and `plan` collects the reads, the steps and every mismatch. Nothing changes.
2. Check. Every byte is checked, and still nothing changes. A resume leaves this out.
3. Fill. The tensors are filled, and every byte is checked as it lands.
4. Restore. The steps give objects their state. If one refuses, a load that has checked first undoes all of it.

`whole` serves `read`, which has no target.
"""
