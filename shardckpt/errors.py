"""The errors, split by what the caller does next."""

from shardckpt.text import printable


class ShardckptError(Exception):
    """Base of every error that shardckpt raises."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class UsageError(ShardckptError):
    """The call cannot be carried out as it is written: change its arguments."""


class NotFoundError(ShardckptError):
    """There is no such checkpoint: check the path, step or key."""


class MismatchError(ShardckptError):
    """The checkpoint does not fit the target: fix the target, or pass strict=False."""


class UnsupportedError(ShardckptError):
    """A value, setup or file is beyond this version or its limits: leave it out, or upgrade."""


class DamagedError(ShardckptError):
    """Stored bytes are proven wrong or missing: use another checkpoint or a backup."""


class StorageError(ShardckptError):
    """The storage failed or refused, which proves nothing about the data: fix it and repeat the call."""

    errno: int | None = None


class NoSpaceError(StorageError):
    """The disk or the quota is full: make room and repeat the call."""


class RankError(ShardckptError):
    """Another rank failed, stalled or disagreed: look at the rank that the message names."""


class Preempted(SystemExit):
    """No error: a Checkpointer has saved `step` durably, and ends the job with the status that SIGTERM would give."""

    def __init__(self, step: int | None = None) -> None:
        super().__init__(143)
        self.step = step

    def __reduce__(self) -> tuple[type, tuple[int | None]]:
        return Preempted, (self.step,)
