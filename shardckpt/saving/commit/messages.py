"""What the ranks tell each other during a transaction. Orders come from the first rank, and reports go to it."""

from shardckpt.ranks.messages import Message
from shardckpt.saving.places import FolderRef


class Write(Message):
    """Store your shards in `folder`, and then your index."""

    folder: FolderRef
    owner: str  # a file that the first rank made there, which shows whether the folder is shared
    earlier: tuple[FolderRef, ...]  # where unchanged shards may be linked from
    distrust: bool  # one of those is damaged, so link nothing without reading it
    only_reuse: bool = False  # link what can be linked and write nothing, to learn how much room is needed


class Wait(Message):
    """There is no room yet. Report back, so that nobody's timeout runs out."""


class Done(Message):
    """The checkpoint is committed. Byte counts are totals over all ranks."""

    folder: FolderRef
    written: int
    reused: int


class Written(Message):
    shards: tuple[tuple[str, int, bool], ...]  # the name and size of each that is in the folder, and if it was reused
    indexes: tuple[tuple[str, int], ...]  # name and size
    missing: tuple[int, ...]  # bytes of shards that are not in the folder, on each machine that is to get them
    non_finite: tuple[tuple[str, int, bool], ...]  # each a NonFinite


class Failed(Written):
    """The storage refused. The other fields say how far this rank got."""

    errno: int | None
    detail: str


class Unshared(Message):
    """This rank cannot see the folder."""


Order = Write | Wait | Done
Report = Written | Unshared | None
