"""Work after a load that goes through torch's collectives, which hang or mix up values unless all ranks are in step.

So it runs once every rank has loaded, in one order, and only where all the ranks that it needs take part in the call.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from shardckpt.format.digests import digest
from shardckpt.format.values import Path


class Collective(NamedTuple):
    """Work on a layer that blocks until all of `ranks` do it too."""

    layer: str
    ranks: tuple[int, ...]
    run: Callable[[], None]


Offer = tuple[bytes, int]  # the name of a batch, and how many ranks it needs


class Collectives:
    """One rank's, in a batch for each module and set of ranks, so that its report stays small."""

    def __init__(self) -> None:
        self._batches: dict[bytes, list[Collective]] = {}

    def add(self, path: Path, collectives: Iterable[Collective]) -> None:
        by_ranks: dict[tuple[int, ...], list[Collective]] = {}
        for each in sorted(collectives, key=lambda each: each.layer):
            by_ranks.setdefault(each.ranks, []).append(each)
        for ranks, batch in by_ranks.items():
            self._batches[digest(repr((path, ranks, [each.layer for each in batch])).encode())] = batch

    @property
    def offers(self) -> list[Offer]:
        return [(name, len(batch[0].ranks)) for name, batch in self._batches.items()]

    def run(self, agreed: Sequence[bytes]) -> None:
        for name in agreed:
            for each in self._batches.get(name, ()):
                each.run()


def agreed_on(offers: Iterable[Offer]) -> list[bytes]:
    """The first rank's side. It takes the offers of all ranks."""
    return sorted(name for (name, needed), count in Counter(offers).items() if count == needed)
