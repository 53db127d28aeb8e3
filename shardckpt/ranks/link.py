"""A private gloo pair between two ranks. It carries messages, each of which may have bulk bytes behind it."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardckpt.format.digests import DIGEST_BYTES, digest
from shardckpt.ranks.messages import from_wire, to_wire

CALLER, SERVER = 0, 1
_HEAD = struct.Struct(f"<QQ{DIGEST_BYTES}s{DIGEST_BYTES}s")  # the sizes and digests of the message and the bulk
_UNCHECKED = bytes(DIGEST_BYTES)
_FOR_GOOD = timedelta(days=365)
_TO_CONNECT = timedelta(seconds=15)  # once both have given their addresses. Nothing can cut that wait short.


class Pair:
    """Bytes of known lengths, in both directions. Failures are RuntimeErrors."""

    def __init__(self, store: Any, side: int, seconds: float, polls: Callable[[], Iterator[None]]) -> None:
        self._other, self._timeout = 1 - side, timedelta(seconds=seconds)
        self._store = _PolledStore(store, polls)
        self._group: Any = dist.ProcessGroupGloo(self._store, side, 2, min(self._timeout, _TO_CONNECT))

    def send(self, memory: memoryview) -> None:
        self._group.send([as_tensor(memory)], self._other, 0).wait(self._timeout)

    def receive(self, memory: memoryview, for_good: bool = False) -> None:
        self._group.recv([as_tensor(memory)], self._other, 0).wait(_FOR_GOOD if for_good else self._timeout)

    def close(self) -> None:
        """A wait that times out closes gloo's connection, and so ends every other wait at both of its ends."""
        with suppress(RuntimeError):
            self._group.recv([torch.empty(1)], self._other, 1).wait(timedelta(milliseconds=1))

    @property
    def keys(self) -> list[str]:
        """Those that it has put in the store."""
        return self._store.written


class _PolledStore(dist.Store):
    """A blocking wait would hold the lock of our one connection to the store, which the other threads need too."""

    def __init__(self, store: Any, polls: Callable[[], Iterator[None]]) -> None:
        super().__init__()
        self._store, self._polls = store, polls
        self.written: list[str] = []

    def set(self, key: str, value: Any) -> None:
        self.written.append(key)
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes(self._store.get(key))

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        for _ in self._polls():
            if self._store.check(list(keys)):
                return


def as_tensor(memory: memoryview) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


class Garbled(Exception):
    """The network has changed some bytes. The link is still in step."""


class Arrival(NamedTuple):
    body: memoryview
    body_digest: bytes
    bulk_size: int
    bulk_digest: bytes


class Link:
    """One thread uses it at a time. Each `receive` is followed by one `finish`."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair

    def send(self, message: object, bulk: memoryview | None = None, has_own_digests: bool = False) -> None:
        body = bytearray(to_wire(message))
        bulk_digest = digest(bulk) if bulk and not has_own_digests else _UNCHECKED
        head = _HEAD.pack(len(body), len(bulk or b""), digest(body), bulk_digest)
        for memory in filter(None, (memoryview(bytearray(head + digest(head))), memoryview(body), bulk)):
            self.pair.send(memory)

    def receive(self, for_good: bool = False) -> Arrival:
        self.pair.receive(head := memoryview(bytearray(_HEAD.size + DIGEST_BYTES)), for_good)
        if digest(head[: _HEAD.size]) != head[_HEAD.size :]:
            raise RuntimeError("the network has changed the length of a message")
        body_size, bulk_size, body_digest, bulk_digest = _HEAD.unpack_from(head)
        self.pair.receive(body := memoryview(bytearray(body_size)))
        return Arrival(body, body_digest, bulk_size, bulk_digest)

    def finish(self, arrival: Arrival, into: memoryview | None) -> tuple[Any, memoryview]:
        """The message, and the start of `into`, which now has the bulk."""
        bulk = memoryview(b"") if into is None else into[: arrival.bulk_size]
        if arrival.bulk_size:
            self.pair.receive(bulk)
        is_bulk_wrong = arrival.bulk_digest != _UNCHECKED and digest(bulk) != arrival.bulk_digest
        if is_bulk_wrong or digest(arrival.body) != arrival.body_digest:
            raise Garbled
        return from_wire(bytes(arrival.body)), bulk
