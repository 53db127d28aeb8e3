"""A team whose messages go through torch.distributed's key-value store.

Unlike collectives, that works under any backend and from a background thread, and it shows which rank is missing.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import torch.distributed as dist

from shardckpt import errors
from shardckpt.errors import RankError, ShardckptError
from shardckpt.format.digests import digest
from shardckpt.format.envelope import pack
from shardckpt.ranks.messages import Message, from_wire, to_wire
from shardckpt.ranks.team import A, R, RankLost, Team
from shardckpt.storage.cancellation import pause
from shardckpt.text import log, some_of

_PATIENCE_SECONDS = 90.0  # by default, an NFS client remembers for up to 60 that a file is missing
_PART_BYTES = 4 << 20  # TCPStore refuses values over 8 MB
_COMMITTING = b"committing"
_NO_OFFER = "-"  # in the place of a meeting's name
_EAGER_SECONDS, _SLOW_POLL_SECONDS, _THOROUGH_SECONDS = 0.9, 0.27, 2.6
_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 60.0, 240.0
_NAMED_RANKS = 8


class Report(Message):
    call: str
    content: bytes  # unpacked only once all ranks are known to make the same call


class Answer(Message):
    content: Any


class Failure(Message):
    """Takes the place of a report or an answer."""

    kind: str
    text: str
    errno: int | None

    def as_error(self) -> ShardckptError:
        error = vars(errors)[self.kind](self.text)
        if isinstance(error, errors.StorageError):
            error.errno = self.errno
        return error


class StoreTeam(Team):
    """The first rank opens a meeting with a random name, so no message of an earlier call or job is ever misread."""

    def __init__(self, store: Any, ranks: list[int], rank: int, call: str, timeout: float, server: Any = None) -> None:
        """`server` is the job's own store, which ends when it is dropped, as by destroy_process_group()."""
        self._server = server
        self.rank, self.size = rank, len(ranks)
        self.name = "shardckpt/" + digest(pack(ranks)).hex()[:16]
        self.patience = min(timeout / 2, _PATIENCE_SECONDS)
        self._store, self._ranks, self.call, self.timeout = store, ranks, call, timeout
        self._meeting = ""
        self._round = 0
        self._present = 0  # ranks that will read the last answer
        self._over = False
        self._keys: set[str] = set()  # to delete
        self._has_offers = False
        self._offers_seen = {_NO_OFFER}

    def exchange(self, report: R, decide: Callable[[list[R]], A]) -> A:
        return self._exchange(Report(self.call, to_wire(report)), decide)

    def meeting_place(self, name: str) -> Any:
        return dist.PrefixStore(self._key(name), self._store)

    def end_exchanges(self) -> None:
        self._over = True

    def _exchange(self, message: Report | Failure, decide: Callable[[list[Any]], Any]) -> Any:
        self._over = True  # unless this round ends well
        try:
            answer = self._follow(message) if self.rank else self._lead(message, decide)
        except RuntimeError as error:
            if not type(error).__name__.startswith("Dist"):
                raise
            raise RankError(
                f"Lost the job's store during {self.call}: rank 0 or the launcher has died ({error})."
            ) from error
        self._round += 1
        self._over = False
        return answer

    def _lead(self, own: Report | Failure, decide: Callable[[list[Any]], Any]) -> Any:
        if not self._meeting:
            self._meeting = os.urandom(8).hex()
            self._store.set(self.name, self._meeting)
        keys = [self._key(rank) for rank in range(self.size)]
        self._put(keys[0], None)
        for _ in self._polls():
            if self._store.check(keys):
                break
        messages: list[Any] = [own, *map(self._whole, keys[1:], self._store.multi_get(keys[1:]))]
        self._present = sum(isinstance(message, Report) for message in messages[1:])
        try:
            self._raise_failures(messages)
            answer = decide([from_wire(message.content) for message in messages])
        except Exception as error:
            self._put(self._key("answer"), own if isinstance(own, Failure) else self._described(error))
            raise
        self._put(self._key("answer"), Answer(answer))
        return answer

    def _raise_failures(self, messages: list[Any]) -> None:
        for message in messages:
            if isinstance(message, Failure):
                raise message.as_error()
        calls = {message.call: rank for rank, message in zip(self._ranks, messages, strict=True)}
        if len(calls) > 1:
            raise RankError(
                "The ranks disagree: " + some_of(f"rank {rank} called {call}" for call, rank in calls.items()) + "."
            )

    def _follow(self, message: Report | Failure) -> Any:
        if self._round:
            self._put(self._key(self.rank), message)
        for is_thorough in self._polls():
            if not self._round and (is_thorough or not self._meeting):
                self._join(message)
            if self._meeting and isinstance(message, Failure):
                return None
            if self._meeting and self._store.check([self._key("answer")]):
                break
        answer = self._get(self._key("answer"))
        self._present = 1
        if isinstance(answer, Failure):
            raise answer.as_error()
        self._delete_keys_of(self._key(self.rank))
        return answer.content

    def _join(self, message: Report | Failure) -> None:
        """Called again and again in the first round, since the meeting on offer may be a dead leader's."""
        self._has_offers = self._has_offers or self._store.check([self.name])
        offered = self._store.get(self.name).decode() if self._has_offers else _NO_OFFER
        if offered in self._offers_seen:
            return
        self._offers_seen.add(offered)
        last = f"{self.name}/last/{self.rank}"  # the meeting that this rank was at before
        has_been_there = self._store.check([last]) and self._store.get(last).decode() == offered
        if has_been_there or self._store.check([f"{self.name}/{offered}/outcome"]):
            return
        # The offer is read again: the leader withdraws it, then deletes the key that shows a meeting to be over.
        if self._store.get(self.name).decode() == offered:
            self._meeting = offered
            self._store.set(last, offered)
            self._put(self._key(self.rank), message)

    def _polls(self) -> Iterator[bool]:
        """Yields until the timeout, or until another rank has given up. Blocking calls would hold the store's lock.

        Only where it yields True may the caller send more than one message.
        """
        start = time.monotonic()
        next_notice = _FIRST_NOTICE_SECONDS
        is_thorough, last_thorough = True, 0.0
        while True:
            yield is_thorough
            waited = time.monotonic() - start
            if waited > self.timeout:
                raise RankError(self._give_up(self._who_is_missing(self.timeout)))
            if waited > next_notice:
                next_notice = waited + _NOTICE_SECONDS
                self._say_who_is_missing(waited)
            if is_thorough and waited > 0.05:
                self.raise_if_given_up()
            pause(self.pause_after(waited))
            if is_thorough := waited < _EAGER_SECONDS or waited - last_thorough > _THOROUGH_SECONDS:
                last_thorough = waited

    def pause_after(self, waited: float) -> float:
        """At first it costs a twentieth of the wait. After that, a rank sends fewer than five messages a second."""
        return 0.0002 + waited / 20 + self.size / 50_000 if waited < _EAGER_SECONDS else _SLOW_POLL_SECONDS

    def raise_if_given_up(self) -> None:
        if self._meeting and self._store.check([self._outcome]):
            if (outcome := self._store.get(self._outcome)) != _COMMITTING:
                raise RankError(outcome.decode())

    def _absent_among(self, ranks: range) -> Iterator[int]:
        """By halves, so that a few among many cost few messages."""
        if self._store.check([self._key(at) for at in ranks]):
            return
        if len(ranks) == 1:
            yield ranks[0]
        else:
            yield from self._absent_among(ranks[: len(ranks) // 2])
            yield from self._absent_among(ranks[len(ranks) // 2 :])

    def _who_is_missing(self, waited: float) -> str:
        absent = list(islice(self._absent_among(range(self.size)), _NAMED_RANKS + 1)) if self._meeting else []
        named = ", ".join(str(self._ranks[at]) for at in absent[:_NAMED_RANKS] or [0])
        who = f"rank {named}" if len(absent) < 2 else f"ranks {named}" + " and more" * (len(absent) > _NAMED_RANKS)
        if self._round == 0:
            return (
                f"Waited {waited:g} s for {who} to call {self.call}. Every rank must make this call; "
                "to act on one rank only, pass alone=True."
            )
        return f"Waited {waited:g} s for {who} during {self.call}: it has died or stalled, or timeout= is too low."

    def _say_who_is_missing(self, waited: float) -> None:
        """NCCL's watchdog may end the job long before the timeout, and name nobody."""
        if not (self.rank and self._meeting):
            so_far = self._who_is_missing(round(waited))
            log.warning("Still waiting. %s", so_far.partition(":")[0] + "." if self._round else so_far)

    def _give_up(self, reason: str) -> str:
        outcome = self._store.compare_set(self._outcome, "", reason) if self._meeting else reason.encode()
        if not self.rank:  # stay until the others have read why
            self._present = self._count_reports()
        return f"{reason} The commit had begun, and may still finish." if outcome == _COMMITTING else outcome.decode()

    def _count_reports(self) -> int:
        """Those of the other ranks, in this round."""
        return sum(self._store.check([self._key(at)]) for at in range(1, self.size))

    def commit_or_fail(self) -> None:
        self._keys.add(self._outcome)
        if (outcome := self._store.compare_set(self._outcome, "", _COMMITTING.decode())) != _COMMITTING:
            raise RankError(outcome.decode())

    def leave(self, error: BaseException | None) -> None:
        with suppress(RankError, RuntimeError):
            if error is not None and not isinstance(error, Exception):
                self._give_up(f"Rank {self._ranks[self.rank]} was interrupted during {self.call}.")
            elif isinstance(error, RankLost) and not self._over:
                self._give_up(str(error))
            elif error is not None and not self._over:
                self._present = 0
                with suppress(ShardckptError):
                    self._exchange(self._described(error), lambda _: None)
            if self._meeting and not self.rank:
                self._close(clean=error is None)
            elif self._meeting and (self._present or self._store.check([self._outcome])):
                self._store.add(self._left, 1)
        self._server = None

    def _close(self, clean: bool) -> None:
        """Waits until the others have read the last answer: this rank may host the store, and exit next."""
        start = time.monotonic()
        self._store.set(self.name, _NO_OFFER)
        if not clean and self._store.check([self._outcome]):
            self._present = self._count_reports()
        while self._store.add(self._left, 0) < self._present:
            if (waited := time.monotonic() - start) > min(self.timeout, 5):
                return
            time.sleep(self.pause_after(waited))
        if clean:
            for key in (*self._keys, self._left):
                self._store.delete_key(key)

    def _described(self, error: BaseException) -> Failure:
        who = f"Rank {self._ranks[self.rank]} failed"
        number = getattr(error, "errno", None)
        if not isinstance(error, ShardckptError):
            return Failure("RankError", f"{who}: {type(error).__name__}: {error}", number)
        public_kind = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in vars(errors))
        return Failure(public_kind, str(error) if self._over else f"{who}: {error}", number)

    def _key(self, slot: int | str) -> str:
        return f"{self.name}/{self._meeting}/{self._round}/{slot}"

    @property
    def _outcome(self) -> str:
        return f"{self.name}/{self._meeting}/outcome"

    @property
    def _left(self) -> str:
        return f"{self.name}/{self._meeting}/left"

    def _put(self, key: str, message: Message | None) -> None:
        data = to_wire(message)
        parts = [data[start : start + _PART_BYTES] for start in range(0, len(data), _PART_BYTES)]
        for number, part in enumerate(parts[1:], 1):
            self._store.set(f"{key}/{number}", part)
        self._store.set(key, len(parts).to_bytes(4, "little") + parts[0])
        self._keys.update((key, *(f"{key}/{number}" for number in range(1, len(parts)))))

    def _get(self, key: str) -> Any:
        return self._whole(key, self._store.get(key))

    def _delete_keys_of(self, key: str) -> None:
        for each in [each for each in self._keys if f"{each}/".startswith(f"{key}/")]:
            self._store.delete_key(each)

    def _whole(self, key: str, first: bytes) -> Any:
        rest = [f"{key}/{number}" for number in range(1, int.from_bytes(first[:4], "little"))]
        return from_wire(b"".join((first[4:], *map(self._store.get, rest))))
