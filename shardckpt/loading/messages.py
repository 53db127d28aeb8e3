"""What the ranks tell each other during a load. Orders come from the first rank, and reports go to it."""

from collections.abc import Mapping, Sequence

from shardckpt.format.boxes import Box
from shardckpt.loading.sharing.needs import Circle, Needs
from shardckpt.ranks.messages import Message
from shardckpt.storage.node_local import Holders


class LookAround(Message):
    """The first rank finds no checkpoint. Say whether you do, which would show that the folder is not shared."""


class Prepare(Message):
    """Plan the load of this checkpoint, and change nothing."""

    place: int  # its position among ReadOptions.places
    name: str  # of its folder; empty where the caller named the checkpoint itself
    manifest: bytes
    split_otherwise: Sequence[int] = ()  # what all ranks have reported of that so far
    may_share: bool = False  # report the needs, and look at no file before `Share`
    holders: Holders | None = None


class Share(Message):
    """These ranks need the same bytes, so find your share of them."""

    circles: Sequence[Circle]


class Check(Message):
    """It fits on all ranks, so check its bytes, and still change nothing."""


class Read(Message):
    """Nothing is known to be wrong on any rank, so fill the tensors."""

    risk: int = 0  # the highest Risk of any rank


class PassOn(Message):
    """All ranks have read their shares, so give them to each other."""


class ReadTheRest(Message):
    """That has failed, so read the others' shares too."""


class Restore(Message):
    """All ranks' digests have matched, so give the objects their state."""

    damage: Sequence[str]  # why newer checkpoints were passed over
    remarks: Sequence[str]


class Loaded(Message):
    """All ranks' objects have taken their state."""

    skipped: Sequence[str]  # mismatches that strict=False lets pass
    collectives: Sequence[bytes]  # those that are to run now, in this order


class Prepared(Message):
    """How the checkpoint fits one rank's target. Findings describes the fields."""

    problems: Sequence[str]
    unfit: Sequence[str]
    unexpected: Mapping[str, Sequence[str]]
    unmatched: str | None
    base_sums: Mapping[str, tuple[int, Sequence[tuple[Box, int]]]]
    unused_skips: Sequence[str]
    collectives: Sequence[tuple[bytes, int]] = ()
    split_otherwise: Sequence[int] = ()  # the unequal copies of which this rank now has other boxes than it saved
    is_to_be_checked: bool = False
    risk: int = 0
    needs: Needs | None = None


class Unlike(Message):
    """The checkpoint may be intact, but the load was planned for one with other keys or shapes."""

    problem: str


class Damaged(Message):
    problem: str
    is_unproven: bool  # a file is missing or short, which on a network mount may be true of this rank's view alone
