"""The files that a framework keeps beside a checkpoint, such as a Trainer's tokenizer, and their digests.

They lie in the run's folder, and belong to its newest checkpoint. A copy that cannot put them there has them inside
its own folder. The manifest has their digests, and an amendment replaces those where files are written later.
An export is those of the files that only repeat the weights for other programs, so the checkpoint can do without it.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from shardckpt.checkpoint.opened import read_metadata
from shardckpt.errors import DamagedError
from shardckpt.format import names
from shardckpt.format.beside import Amendment, Beside, stays_inside
from shardckpt.format.digests import digest_of_each
from shardckpt.run.folders import Committed
from shardckpt.run.listing import Run
from shardckpt.run.trainer.stock import STATE_FILE, is_note
from shardckpt.storage.interface import Entry, File
from shardckpt.storage.location import Location

MEGATRON_FILES = ("common.pt", "metadata.json")
_READ_BYTES = 4 << 20
_DEPTH = 8


def root_of(folder: Committed) -> Location:
    return folder.location / names.BESIDE if names.BESIDE in folder.entries else folder.location.parent


def files_below(root: Location, prefix: str = "") -> Iterator[str]:
    """Their paths, without checkpoints and notes. No link to a folder is followed."""
    for name, entry in root.list().items():
        if not prefix and (is_note(name) or names.parse_folder(name)):
            continue
        if not entry.is_folder and stays_inside(prefix + name):
            yield prefix + name
        elif entry.is_folder and prefix.count("/") < _DEPTH and not (root / name).is_link:
            yield from files_below(root / name, f"{prefix}{name}/")


def files_of(folder: Committed) -> dict[str, Location]:
    """With those that have no digests, because an older release saved the checkpoint or another program added them."""
    root = root_of(folder)
    if root.parent == folder.location:
        return {name: root / name for name in files_below(root)}
    is_a_trainers = names.parse_trainer_folder(root.name) is not None or (root / STATE_FILE).stat()
    if is_a_trainers:
        found = list(files_below(root))
    else:
        found = list(MEGATRON_FILES) if all((root / name).stat() for name in MEGATRON_FILES) else []
        found += [name for name in _record_of(folder).beside if (root / name).stat()]
    return {name: root / name for name in found} if found and _is_newest(folder) else {}


def _record_of(folder: Committed) -> Amendment:
    file = folder.location / names.AMENDMENT
    if (entry := file.stat()) is None:
        return Amendment(folder.manifest().beside)
    return Amendment.parse(read_metadata(file, entry.size), file) if entry.size else Amendment({})


def export_of(folder: Committed) -> Collection[str]:
    with suppress(DamagedError):  # which `problems` reports
        return _record_of(folder).exported
    return ()


def size_and_digest(file: Location) -> tuple[int, bytes]:
    def hashed(opened: File) -> tuple[int, bytes]:
        size, buffer = 0, memoryview(bytearray(_READ_BYTES))

        def parts() -> Iterator[memoryview]:
            nonlocal size
            while count := opened.read_into(buffer, size):
                size += count
                yield buffer[:count]

        found = digest_of_each(parts())
        return size, found

    return file.reading(hashed)


def problems(folder: Committed, root: Location | None = None, with_export: bool = True) -> list[str]:
    """`root` is where a framework reads them, if that may not be where they are."""
    root = root or root_of(folder)
    try:
        record = _record_of(folder)
    except DamagedError as error:
        return [str(error)]
    table = record.beside if with_export else record.without_the_export()
    found = [problem for name, wanted in table.items() if (problem := _problem(folder, root, name, wanted))]
    if found and root.parent != folder.location and not _is_newest(folder):
        return []
    way_on = f"If that was done on purpose, make this an empty file: {folder.location / names.AMENDMENT}"
    return [f"{problem} {way_on}" for problem in found]


def require_intact(folder: Committed, root: Location | None = None, with_export: bool = True) -> None:
    if found := problems(folder, root, with_export):
        raise DamagedError(found[0])


def _problem(folder: Committed, root: Location, name: str, wanted: tuple[int, bytes]) -> str | None:
    """The Trainer's state is special: the checkpoint has the original, from which a resume writes the file again."""
    try:
        found = size_and_digest(root / name)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None if name == STATE_FILE else f"{root / name} is missing."
    if found == wanted or (name == STATE_FILE and found == folder.manifest().beside.get(name)):
        return None
    return f"{root / name} has changed since it was saved."


def _is_newest(folder: Committed) -> bool:
    return all(each.summary.sequence <= folder.summary.sequence for each in Run(folder.location.parent).committed)


class Digests:
    """Takes them for a checkpoint that is being saved. A file is read again only where it has changed."""

    def __init__(self) -> None:
        self._known: dict[Location, tuple[Entry, tuple[int, bytes]]] = {}

    def note(self, file: Location, size_and_digest: tuple[int, bytes]) -> None:
        """For a durable file that was hashed as it was written."""
        if entry := file.stat():
            self._known[file] = entry, size_and_digest

    def of(self, root: Location, paths: Iterable[str]) -> Beside:
        """Of those that exist. They are durable on return, or a power cut would turn them into damage."""
        table = {}
        folders: set[Location] = set()
        for path in sorted(paths):
            file = root / path
            if (entry := file.stat()) is None or entry.is_folder:
                continue
            with suppress(FileNotFoundError):
                if file not in self._known or self._known[file][0] != entry:
                    file.sync()
                    self._known[file] = entry, size_and_digest(file)
                    folders.update(_folders_above(root, path))
                table[path] = self._known[file][1]
        for folder in folders:
            folder.sync()
        return table


def _folders_above(root: Location, path: str) -> Iterator[Location]:
    while "/" in path:
        path = path.rpartition("/")[0]
        yield root / path
    yield root


def amend(checkpoint: Location, amendment: Amendment) -> None:
    file = checkpoint / names.AMENDMENT
    file.remove()
    file.write(amendment.to_bytes())
    checkpoint.sync()


def drop_export(folder: Committed) -> None:
    """It works on a full disk, so the amendment goes first and is written last."""
    record, root = _record_of(folder), root_of(folder)
    (folder.location / names.AMENDMENT).remove()
    folder.location.sync()
    for name in sorted(record.exported, key=lambda name: not name.endswith(".json")):  # an index before its files
        (root / name).remove()
    amend(folder.location, Amendment(record.without_the_export()))
