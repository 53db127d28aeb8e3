"""From a run to live objects.

Every rank follows `loader`, through the exchanges of `following`, whose orders and reports are in `messages`. The first
rank's `leader` makes the decisions: its `choice` of a checkpoint, whether the ranks' `mismatches` let it pass, and when
all fall back. A load has four parts, and all ranks finish each before any begins the next.

1. Plan. The walk in `match` pairs the saved tree with the target, `fill` says how each kind of thing takes its part,
   and `plan` collects the reads, the steps and every mismatch. Frameworks join in through `hooks`. Nothing changes.
2. Check. Every byte is checked, and still nothing changes. A resume leaves this out, unless it is small and casts.
3. Fill. The tensors are filled, and every byte is checked as it lands. From a network, `sharing` divides the reads.
4. Restore. The steps give objects their state. If one refuses, a load that has checked first undoes all of it, where
   there was room for a copy.

`whole` serves `read`, which has no target.
"""
