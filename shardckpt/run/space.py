"""Room on the disk: checking for it, making it, and warning before it runs out."""

from shardckpt.run import claims
from shardckpt.run.listing import Run
from shardckpt.run.retention import Retention, clearable_debris
from shardckpt.storage.location import Location
from shardckpt.stream.workspace import Workspace
from shardckpt.text import byte_size, log

_QUIET_SECONDS_WHEN_SHORT = 60


def is_short(place: Location, needed: int) -> bool:
    space = place.space()
    return space is not None and space.free < needed


def facts(place: Location, needed: int) -> str:
    space = place.space()
    free = f"{space.filesystem} has {byte_size(space.free)} free" if space else "the free space is unknown"
    return f"It needs {byte_size(needed)} more, and {free}."


def make_room(run: Run, place: Location, retention: Retention, workspace: Workspace) -> None:
    """Deletes early what the save would have deleted after its commit."""
    for folder in clearable_debris(run):
        if folder.location.parent == place:
            claims.delete(folder, _QUIET_SECONDS_WHEN_SHORT)
    for folder in retention.proven_surplus(run, workspace, coming=1):
        if folder.location.parent == place and claims.delete(folder):
            log.warning("Deleted %s early, to make room.", folder.location)


def warn_if_next_will_not_fit(run: Run, place: Location, needed: int, retention: Retention) -> None:
    if not is_short(place, needed):
        return
    going = retention.surplus(run, coming=1)
    staying = {name for folder in run.committed if folder not in going for name in folder.manifest.files}
    freed = {name: size for folder in going for name, size in folder.manifest.files.items() if name not in staying}
    if is_short(place, needed - sum(freed.values())):
        log.warning("The next save will not fit in %s. %s Free some space now.", place, facts(place, needed))
