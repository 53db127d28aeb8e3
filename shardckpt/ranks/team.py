"""How the ranks of one call talk: each reports, the first decides, and all hear the answer."""

from collections.abc import Callable
from typing import Any, TypeVar

from shardckpt.errors import RankError

DEFAULT_TIMEOUT = 1800.0
R = TypeVar("R")
A = TypeVar("A")


class RankLost(RankError):
    """A rank is known to have died or stalled, so nobody need wait for it."""


class Team:
    """The ranks of a call. This class is one process alone, and StoreTeam is several."""

    rank = 0
    size = 1
    name = ""
    call = ""  # what this rank is doing, which must be the same on all
    timeout = DEFAULT_TIMEOUT
    patience = 0.0  # how long a file that one rank made may take to show on another

    def exchange(self, report: R, decide: Callable[[list[R]], A]) -> A:
        """Returns, on every rank, what `decide` made of all the reports on the first."""
        return decide([report])

    def meeting_place(self, name: str) -> Any:
        """A store for some of the ranks to connect through, between two exchanges."""
        raise NotImplementedError

    def pause_after(self, waited: float) -> float:
        """How long to wait before asking the store again."""
        raise NotImplementedError

    def end_exchanges(self) -> None:
        """For a call with work after its last exchange. The others no longer listen, so an error is not sent."""

    def raise_if_given_up(self) -> None:
        """For a rank that waits for anything but a message, which would not hear that the call is off."""

    def commit_or_fail(self) -> None:
        """Raises if a rank has given up, and otherwise keeps any from doing so unheard."""

    def leave(self, error: BaseException | None) -> None:
        """Ends the call, and tells the others of an error that they have not heard of."""

    def __enter__(self) -> "Team":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.leave(error)
