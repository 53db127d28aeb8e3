"""Asks one machine of a call, or all of them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from shardckpt.host.buffers import WINDOW_BYTES
from shardckpt.host.workspace import Workspace
from shardckpt.nodes.machines import Machines
from shardckpt.nodes.own_folder import OwnFolder, Request
from shardckpt.ranks.peers import Peers, Refusal
from shardckpt.ranks.team import Team
from shardckpt.storage.interface import Entry, File
from shardckpt.storage.location import Location

_NO_BULK = memoryview(b"")
Replies = Sequence[tuple[int, Any]]  # each a machine's number, and its result or Refusal


class Listed(NamedTuple):
    """One name on all the machines that have it. A copy that is cut short does not show beside a whole one."""

    is_folder: bool
    size: int
    modified: float
    machines: Sequence[int]

    @property
    def entry(self) -> Entry:
        return Entry(self.is_folder, self.size, self.modified, self.modified)


class Cluster:
    """It serves the other ranks while it is entered. Its users end with an exchange, so that none leaves too early."""

    def __init__(self, team: Team, root: Location, machines: Machines, workspace: Workspace) -> None:
        self.machines, self.own = machines, OwnFolder(root, machines, workspace)
        self._exits = ExitStack()
        if len(machines.all) > 1:
            self.peers = Peers(team, workspace.slots, self._serve, machines.all[machines.own].host)

    def __enter__(self) -> "Cluster":
        if len(self.machines.all) > 1:
            self._exits.enter_context(self.peers)
        return self

    def __exit__(self, *details: Any) -> None:
        self._exits.__exit__(*details)

    def ask(self, number: int, method: str, path: str, *arguments: Any, bulk: memoryview | None = None) -> Any:
        request = Request(method, path, arguments)
        if number == self.machines.own:
            return self.own.do(request, bulk or _NO_BULK, ExitStack())[0]
        return self.peers.ask(self.machines.partner_on(number), request, bulk)

    def ask_all(self, method: str, path: str, *arguments: Any, each_has_it: bool = False) -> dict[int, Any]:
        """For the first rank. A machine without that folder is left out, unless none has it."""
        replies = self._pass_down(Request(method, path, arguments, is_for_all=True))
        errors = [reply.as_error() for _, reply in replies if isinstance(reply, Refusal)]
        for error in errors:
            if not isinstance(error, FileNotFoundError):
                raise error
        if errors and (each_has_it or len(errors) == len(replies)):
            raise errors[0]
        return {number: reply for number, reply in replies if not isinstance(reply, Refusal)}

    def list_all(self, path: str) -> dict[str, Listed]:
        return _merged(self.ask_all("entries", path).values())

    def _serve(self, sent: Sequence[Any], bulk: memoryview, borrowed: ExitStack) -> tuple[Any, memoryview | None]:
        request = Request(*sent)
        return (self._pass_down(request), None) if request.is_for_all else self.own.do(request, bulk, borrowed)

    def _pass_down(self, request: Request) -> Replies:
        below, own = self.machines.ranks_below, partial(self._own_reply, request)
        by_branch = self.peers.ask_each(below, request, own) if below else [own()]
        replies = [each for branch in by_branch for each in branch]
        if request.method != "entries":
            return replies
        # Joined on the way up, since every machine lists every index.
        refusals = [each for each in replies if isinstance(each[1], Refusal)]
        return [*refusals, (self.machines.own, _merged(reply for _, reply in replies if isinstance(reply, dict)))]

    def _own_reply(self, request: Request) -> Replies:
        number = self.machines.own
        try:
            reply = self.own.do(request, _NO_BULK, ExitStack())[0]
        except OSError as error:
            return [(number, Refusal.of(error, f"{self.machines.all[number].host}:"))]
        if request.method == "entries":
            reply = {
                name: Listed(entry.is_folder, entry.size, entry.modified, (number,)) for name, entry in reply.items()
            }
        return [(number, reply)]


def _merged(listings: Iterable[dict[str, Any]]) -> dict[str, Listed]:
    merged: dict[str, Listed] = {}
    for listing in listings:
        for name, (is_folder, size, modified, machines) in listing.items():
            if known := merged.get(name):
                size, modified = max(size, known.size), max(modified, known.modified)
                machines = (*known.machines, *machines)
            merged[name] = Listed(is_folder, size, modified, machines)
    return merged


class PeerFiles:
    """As much of a storage as it takes to read another machine's files. Its paths are those that messages show."""

    def __init__(self, cluster: Cluster, number: int) -> None:
        self._cluster, self._number = cluster, number
        self.root = f"{cluster.machines.all[number].host}:{cluster.machines.all[number].root}"

    def stat(self, path: str) -> Entry:
        if found := self._cluster.ask(self._number, "stat", self._below_the_root(path)):
            return Entry(*found)
        raise FileNotFoundError(path)

    @contextmanager
    def open(self, path: str) -> Iterator[File]:
        yield _PeerFile(self._cluster, self._cluster.machines.partner_on(self._number), self._below_the_root(path))

    def _below_the_root(self, path: str) -> str:
        return path.removeprefix(self.root).lstrip("/")


class _PeerFile:
    def __init__(self, cluster: Cluster, rank: int, path: str) -> None:
        self._peers, self._rank, self._path = cluster.peers, rank, path

    def read_into(self, view: memoryview, position: int) -> int:
        for start in range(0, len(view), WINDOW_BYTES):
            part = view[start : start + WINDOW_BYTES]
            count = self._peers.fetch(self._rank, Request("read", self._path, (position + start, len(part))), part)
            if count < len(part):
                return start + count
        return len(view)

    def is_cached(self, position: int, length: int) -> bool:
        return False

    def bypass_cache(self) -> None:
        pass
