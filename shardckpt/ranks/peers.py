"""Lets any rank of a team ask any other to do something, for as long as one call lasts.

A caller rings a bell in the store, and the two then make a link of their own. A thread serves each link, so a rank
answers whatever its other threads are doing.
"""

import errno
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import LifoQueue
from typing import Any

import torch.distributed as dist

from shardckpt.errors import RankError
from shardckpt.format.shard import round_up
from shardckpt.host import machine
from shardckpt.host.buffers import SlotPool
from shardckpt.host.workers import run_parallel
from shardckpt.ranks.link import CALLER, SERVER, Garbled, Link, Pair
from shardckpt.ranks.messages import Message
from shardckpt.ranks.team import RankLost, Team
from shardckpt.storage import cancellation
from shardckpt.storage.interface import Exhausted
from shardckpt.storage.location import is_passing
from shardckpt.text import log

_TRIES = 3  # where the network changes bytes
_LOOK_AROUND_SECONDS, _PARTING_SECONDS = 0.2, 2.0

# Takes a request, its bulk, and a stack that is closed once the reply has gone. Gives the reply and its bulk.
Handler = Callable[[Any, memoryview, ExitStack], tuple[Any, memoryview | None]]


def links_to_each_peer() -> int:
    """Also the number of shards that a rank receives at a time, each of which takes a slot."""
    return max(2, machine.threads() // 3)


class Refusal(Message):
    """An OSError, in the place of a reply."""

    number: int | None
    text: str

    @classmethod
    def of(cls, error: OSError, where: str) -> "Refusal":
        return cls(error.errno, f"{error.strerror or error}, {where}{error.filename or ''}")

    def as_error(self) -> OSError:
        error = OSError(self.number, self.text)
        return Exhausted(*error.args) if is_passing(error) else error


class Breakdown(Message):
    """Any other error."""

    text: str


class SendAgain(Message):
    pass


class Peers:
    """A peer that dies or stalls gives RankLost. One whose storage fails gives that OSError."""

    def __init__(self, team: Team, slots: SlotPool, handler: Handler, host: str) -> None:
        self._team, self._slots, self._handler, self._host = team, slots, handler, host
        self._store = team.meeting_place("peers")
        self._seconds = team.timeout / 2  # so that this rank names the culprit before the others give it up
        self._idle: dict[int, LifoQueue[Link | None]] = defaultdict(self._new_pool)
        self._links: list[Link] = []
        self._keys: list[str] = [f"bell/{team.rank}"]
        self._lost: dict[int, RankError] = {}
        self._lock, self._is_over = threading.Lock(), threading.Event()
        self._room = threading.Semaphore(links_to_each_peer())
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> "Peers":
        self._start(self._answer_the_bell)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with suppress(RuntimeError):
            if isinstance(error, Exception):
                self._store.set(f"gone/{self._team.rank}", f"Rank {self._team.rank} failed: {error}"[:4000])
        with self._lock:
            self._is_over.set()
        if error:
            self._close_links(_PARTING_SECONDS)  # a thread may be in the middle of connecting to a rank that has died
        else:
            self._close_links_meanwhile()
        with suppress(RuntimeError):
            for key in self._keys:
                self._store.delete_key(key)

    def _close_links_meanwhile(self) -> None:
        """Nothing travels after a call's last exchange, and gloo takes 10 ms to let go of each link."""
        self._threads[0].join()  # which would ring the bell's key back into the store
        try:
            threading.Thread(target=self._close_links, args=(None,), name="shardckpt-peer").start()
        except RuntimeError:  # the interpreter is ending
            self._close_links(None)

    def _close_links(self, seconds: float | None) -> None:
        run_parallel(self._links, lambda link: link.pair.close(), len(self._links))
        start = time.monotonic()
        for thread in self._threads:
            thread.join(seconds and max(0, start + seconds - time.monotonic()))
        self._links.clear()
        self._idle.clear()

    def ask(self, rank: int, request: object, bulk: memoryview | None = None) -> Any:
        """`bulk` has digests of its own, and the handler raises Garbled where it does not match them."""
        with self._link_to(rank) as link:
            link.send(request, bulk, has_own_digests=True)
            return self._reply(rank, link, partial(link.send, request, bulk, True), None)[0]

    def fetch(self, rank: int, request: object, into: memoryview) -> int:
        """Returns the size of the reply's bulk."""
        with self._link_to(rank) as link:
            link.send(request)
            return len(self._reply(rank, link, partial(link.send, request), into)[1])

    def ask_each(self, ranks: Sequence[int], request: object, meanwhile: Callable[[], Any]) -> list[Any]:
        """What `meanwhile` gives, and then their replies. All work on it at once."""
        if not ranks:
            return [meanwhile()]
        with self._link_to(ranks[0]) as link:
            link.send(request)
            try:
                results = self.ask_each(ranks[1:], request, meanwhile)
            except Exception:
                self._reply(ranks[0], link, partial(link.send, request), None)  # which keeps the link in step
                raise
            return [*results, self._reply(ranks[0], link, partial(link.send, request), None)[0]]

    def _reply(
        self, rank: int, link: Link, send_again: Callable[[], None], into: memoryview | None
    ) -> tuple[Any, memoryview]:
        for attempt in range(_TRIES):
            if attempt:
                log.warning("The network has changed some bytes on their way to or from rank %d. Sending again.", rank)
                send_again()
            with suppress(Garbled):
                reply, bulk = link.finish(link.receive(), into)
                if isinstance(reply, Refusal):
                    raise reply.as_error()
                if isinstance(reply, Breakdown):
                    raise RankError(reply.text)
                if not isinstance(reply, SendAgain):
                    return reply, bulk
        raise Exhausted(errno.EIO, f"The network keeps changing the bytes between ranks {self._team.rank} and {rank}")

    @staticmethod
    def _new_pool() -> LifoQueue[Link | None]:
        """None stands for a link that is yet to be made."""
        pool: LifoQueue[Link | None] = LifoQueue()
        for _ in range(links_to_each_peer()):
            pool.put(None)
        return pool

    @contextmanager
    def _link_to(self, rank: int) -> Iterator[Link]:
        with self._lock:
            pool = self._idle[rank]
        link = pool.get()
        try:
            if rank in self._lost:
                raise self._lost[rank]
            link = link or self._connect(f"{rank}/{self._store.add(f'bell/{rank}', 1)}", CALLER, rank)
            yield link
        except RuntimeError as error:
            raise self._lost.setdefault(rank, self._why_lost(rank, error)) from None
        except (OSError, RankError):
            raise
        except BaseException:  # such as Ctrl-C, between a request and its reply
            self._lost[rank] = RankError(f"Rank {self._team.rank} was interrupted during {self._team.call}.")
            raise
        finally:
            pool.put(link)

    def _why_lost(self, rank: int, error: RuntimeError) -> RankError:
        with suppress(RuntimeError):
            if self._store.check([f"gone/{rank}"]):
                return RankError(self._store.get(f"gone/{rank}").decode())
        cause = str(error).partition("\n")[0].rpartition("] ")[2][:200]
        return RankLost(
            f"Rank {self._team.rank} has lost rank {rank} during {self._team.call} ({cause}). It has died or stalled, "
            "or GLOO_SOCKET_IFNAME does not name the network between them."
        )

    def _connect(self, name: str, side: int, other: int | None) -> Link:
        pair = Pair(dist.PrefixStore(name, self._store), side, self._seconds, partial(self._polls, other))
        with self._lock:
            self._keys += [f"{name}/{key}" for key in pair.keys]
            if not self._is_over.is_set():
                self._links.append(link := Link(pair))
                return link
        pair.close()
        raise RuntimeError("the call is over")

    def _polls(self, other: int | None) -> Iterator[None]:
        start = time.monotonic()
        while (waited := time.monotonic() - start) < self._seconds and not self._is_over.is_set():
            yield
            if waited > _LOOK_AROUND_SECONDS:
                if self._store.check([f"gone/{other}"]):
                    break
                self._team.raise_if_given_up()
            cancellation.pause(self._team.pause_after(waited))
        raise RuntimeError(f"no answer in {waited:.0f} s")

    def _start(self, work: Callable[[], None]) -> None:
        with self._lock:
            if not self._is_over.is_set():
                (thread := threading.Thread(target=work, name="shardckpt-peer", daemon=True)).start()
                self._threads.append(thread)

    def _answer_the_bell(self) -> None:
        rank = self._team.rank
        answered = 0
        since = time.monotonic()
        with suppress(RuntimeError):  # the store has gone, which the next exchange reports
            while not self._is_over.wait(self._team.pause_after(time.monotonic() - since)):
                rung = self._store.add(f"bell/{rank}", 0)
                while answered < rung:
                    answered += 1
                    self._start(partial(self._serve, f"{rank}/{answered}"))
                    since = time.monotonic()

    def _serve(self, name: str) -> None:
        with suppress(RuntimeError, RankError):  # it ends when either side closes the link
            link = self._connect(name, SERVER, None)
            try:
                while True:
                    self._serve_one(link)
            finally:
                link.pair.close()

    def _serve_one(self, link: Link) -> None:
        arrival = link.receive(for_good=True)
        with ExitStack() as borrowed:
            into, out = None, None
            if arrival.bulk_size:
                borrowed.enter_context(self._room)
                into = borrowed.enter_context(self._slots.slot(round_up(arrival.bulk_size))).view
            try:
                request, bulk = link.finish(arrival, into)
            except Garbled:
                return link.send(SendAgain())
            try:
                reply, out = self._handler(request, bulk, borrowed)
            except Garbled:
                reply = SendAgain()
            except OSError as error:
                reply = Refusal.of(error, f"{self._host}:")
            except Exception as error:
                reply = Breakdown(str(error) if isinstance(error, RankError) else f"Rank {self._team.rank}: {error!r}")
            link.send(reply, out)
