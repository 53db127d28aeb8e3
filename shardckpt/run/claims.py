"""Claiming a folder to write or delete it. A claim is an empty file, so it needs no lock and outlives no process."""

import errno
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import count

from shardckpt.errors import DamagedError, RankError
from shardckpt.format import names
from shardckpt.host.fan_out import fan_out
from shardckpt.run import owners
from shardckpt.run.folders import Committed, Folder, examine
from shardckpt.run.owners import QUIET_SECONDS
from shardckpt.storage.explain import OUT_OF_SPACE
from shardckpt.storage.location import Location
from shardckpt.storage.node_local import SpreadStorage
from shardckpt.text import log

_TRIES_TO_MARK = 3


def is_abandoned(folder: Folder, quiet_limit: float = QUIET_SECONDS) -> bool:
    return owners.are_gone(folder.entries, folder.last_change, quiet_limit)


def is_being_read(folder: Folder) -> bool:
    readers = [name.removeprefix(names.READER_PREFIX) for name in folder.entries if names.parse_reader(name)]
    last_renewed = max((folder.entries[names.READER_PREFIX + name].modified for name in readers), default=0.0)
    return not (folder.is_debris or owners.are_gone(readers, last_renewed))


def remove_tree(location: Location, last: str | None = None) -> None:
    """It follows no link. The file named `last` goes only once the removal of all others is durable."""
    if location.is_link:
        return location.remove()
    entries = location.list()
    for name, entry in entries.items():
        if entry.is_folder:
            remove_tree(location / name)
        elif name != last:
            (location / name).remove()
    if last and last in entries:
        with suppress(FileNotFoundError):  # another job may be clearing the same debris
            location.sync()
        (location / last).remove()
    location.remove_folder_if_empty()


def touch_if_room(file: Location) -> bool:
    """Deleting has to work on a disk so full that not even an empty file fits."""
    try:
        file.touch()
    except OSError as error:
        if error.errno not in OUT_OF_SPACE:
            raise
        return False
    return True


class Claim:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.owner = owners.new_owner()
        self.is_adopted = False

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @classmethod
    def for_save(cls, place: Location, step: int | None, sequence: int, known: Collection[Folder]) -> "Claim":
        """A marked folder: the debris of the same save where its writer is gone, or else a new one."""
        by_path = {folder.location.path: folder for folder in known}
        for repeat in count(1):
            claim = cls(place / names.folder_name(step, sequence, repeat))
            try:
                existing = by_path.get(claim.folder.path)
                is_ours = claim._create() if existing is None else (existing.is_debris and claim._adopt(existing))
                if is_ours:
                    # The mark must outlast a power cut that any shard outlasts, or debris would look like damage.
                    claim.folder.sync()
                    place.sync()
                    return claim
            except BaseException:
                claim.release()
                raise
            claim.release()
        raise AssertionError

    def _create(self) -> bool:
        try:
            self.folder.make_folder()
        except FileExistsError:
            return False
        # To another job the empty folder is debris. It may clear away the folder, or only what is put in it now.
        own = (self.owner, names.INCOMPLETE)
        for _ in range(_TRIES_TO_MARK):
            try:
                for name in own:
                    (self.folder / name).touch()
            except FileNotFoundError:
                return False
            # A store without folders lets two jobs get this far.
            listed = self.folder.list()
            if names.MANIFEST in listed:
                with suppress(PermissionError):
                    (self.folder / names.INCOMPLETE).remove()
            if listed.keys() - own:
                return False
            if all(self._is_still_there(name, listed) for name in own):
                return True
        raise OSError(errno.EIO, "Files that were just made in this folder keep vanishing", self.folder.path)

    def _is_still_there(self, name: str, listed: Collection[str]) -> bool:
        """After a listing that showed no other owner. Outside a bucket, a deletion may have ended while it ran."""
        return (self.folder.is_in_a_bucket and name in listed) or bool((self.folder / name).stat())

    def _adopt(self, debris: Folder) -> bool:
        try:
            now = None if self.folder.is_link else self.take_over(debris, QUIET_SECONDS)
            if now and not (self.folder.is_in_a_bucket or any(map(names.parse_owner, debris.entries))):
                self._prove_the_right_to_delete()
        except PermissionError:
            return False
        if now is None or not now.is_debris:
            return False
        (self.folder / names.INCOMPLETE).touch()
        for name in now.entries:
            if not names.is_ours(name) or names.is_content(name) or name in (names.INCOMPLETE, self.owner):
                continue
            if name == names.BESIDE:
                remove_tree(self.folder / name)
            else:
                (self.folder / name).remove()
        self.is_adopted = True
        return True

    def _prove_the_right_to_delete(self) -> None:
        """Debris is of use only where its torn files can be removed. A mount says so only of a file that exists."""
        (self.folder / names.DAMAGED).touch()
        (self.folder / names.DAMAGED).remove()

    def take_over(self, seen: Folder, quiet_limit: float) -> Folder | None:
        """The folder as it is once this claim is its only one, or None where someone else is at work in it.

        Both sides write before they look: a writer commits and then checks its claim, and this removes the
        claim and then checks for a commit. So at least one of them sees the other.
        """
        if not is_abandoned(seen, quiet_limit):
            return None
        if self.folder.is_in_a_bucket:
            # This raises where the policy forbids deleting, before anything is added that would then have to stay.
            (self.folder / self.owner).remove()
        try:
            has_an_owner_file = touch_if_room(self.folder / self.owner)
        except FileNotFoundError:
            return None
        for name in filter(names.parse_owner, seen.entries):
            (self.folder / name).remove()
        now = examine(self.folder)
        if is_being_read(now) or any(names.parse_owner(name) and name != self.owner for name in now.entries):
            return None
        # A deleter that came first takes the owner file along, and the folder's name is then free for a new save.
        return None if has_an_owner_file and not self._is_still_there(self.owner, now.entries) else now

    def check(self) -> None:
        if not (self.folder / self.owner).stat():
            raise OSError(errno.ECANCELED, "Another job took this save for dead and cleared it away", self.folder.path)

    def remove_content(self, but: Collection[str] = (), listed: Collection[str] | None = None) -> None:
        others = set(self.folder.names() if listed is None else listed).difference(but)
        self._remove(filter(names.is_content, others))

    def _remove(self, files: Iterable[str]) -> None:
        if isinstance(self.folder.storage, SpreadStorage):
            return self.folder.storage.remove_several(self.folder.path, list(files))
        fan_out(self.folder, lambda name: (self.folder / name).remove(), sorted(files))

    def unmark(self) -> None:
        (self.folder / names.INCOMPLETE).remove()
        (self.folder / self.owner).remove()
        # With the mark still there, later damage to the manifest would pass for debris.
        self.folder.sync()
        owners.at_work.discard(self.owner)

    def note_commit(self) -> None:
        """Where the mark cannot be removed. Without this, later damage to the manifest would pass for debris."""
        (self.folder / names.COMMITTED).touch()
        self.folder.sync()

    def delete(self, listed: Collection[str] | None = None, has_note: bool = False) -> None:
        """Each sync keeps a power cut from showing a later step without the one before it."""
        touch_if_room(self.folder / names.INCOMPLETE)
        if has_note:
            (self.folder / names.COMMITTED).remove()
        self.folder.sync()
        (self.folder / names.MANIFEST).remove()
        self.folder.sync()
        entries = self.folder.names() if listed is None else listed
        if names.BESIDE in entries:
            remove_tree(self.folder / names.BESIDE)
        self._remove(set(filter(names.is_ours, entries)) - {names.BESIDE, names.INCOMPLETE, self.owner})
        self.folder.sync()
        # Beside files that are not ours the mark stays, or the folder would count as a damaged checkpoint.
        if all(map(names.is_ours, entries if self.folder.is_in_a_bucket else self.folder.names())):
            (self.folder / names.INCOMPLETE).remove()
        self.release()
        self.folder.remove_folder_if_empty()

    def release(self) -> None:
        if self.owner in owners.at_work:
            owners.at_work.discard(self.owner)
            with suppress(OSError, RankError):
                self.folder.storage.remove((self.folder / self.owner).path)


def _is_too_new(folder: Committed) -> bool:
    with suppress(DamagedError):
        if folder.manifest().has_unknown_dtype():
            log.warning("%s is not deleted: it holds a dtype that only a newer shardckpt knows.", folder.location)
            return True
    return False


def _known_names(folder: Folder) -> set[str] | None:
    """Spares a bucket one listing: nobody writes to a committed checkpoint."""
    with suppress(DamagedError):
        if isinstance(folder, Committed) and folder.location.is_in_a_bucket:
            return {*folder.entries, *folder.files()} - {names.MANIFEST}
    return None


def delete(seen: Folder, quiet_limit: float = QUIET_SECONDS, first: Callable[[], None] = lambda: None) -> bool:
    """Deletes a folder unless it is in use, or has changed since it was seen. Of a link, only the link goes.

    `first` is called once that is decided, before anything goes.
    """
    if seen.location.is_link:
        first()
        seen.location.remove()
        return True
    with Claim(seen.location) as claim:
        now = claim.take_over(seen, quiet_limit)
        if now is None or now.is_debris != seen.is_debris or now.pins != seen.pins or now.needs_upgrade:
            return False
        has_new_metrics = set(filter(names.is_metrics, now.entries)) - seen.entries.keys()
        if isinstance(now, Committed) and (has_new_metrics or not now.is_same_as(seen) or _is_too_new(now)):
            return False
        first()
        claim.delete(_known_names(now), has_note=names.COMMITTED in now.entries)
        return True
