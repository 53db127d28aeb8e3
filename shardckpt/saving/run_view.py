"""The run as one save sees it: its folders, the new checkpoint's place in it, and what is pruned afterwards."""

import os

from shardckpt.errors import NotFoundError, ShardckptError, UsageError
from shardckpt.run import claims, space
from shardckpt.run.folders import Committed, Folder
from shardckpt.run.listing import Run
from shardckpt.run.pins import move_pin
from shardckpt.run.retention import clearable_debris
from shardckpt.saving.draft import Identity
from shardckpt.saving.options import WriteOptions
from shardckpt.storage.location import Location
from shardckpt.stream.workspace import Workspace
from shardckpt.text import log

_DEBRIS_TO_LINK_FROM = 2


class RunView:
    def __init__(self, options: WriteOptions, workspace: Workspace, next_identities: dict[Location, Identity]) -> None:
        self._options, self._workspace = options, workspace
        self._next_identities = next_identities  # of each run that has a fallback, as this process last saw it
        self.last_good: Committed | None = None

    def scan(self, place: Location) -> Run:
        """Lists the run and its fallback. `place` is the one of the two that is being written to."""
        options = self._options
        try:
            run = Run(options.dir, options.fallback)
        except NotFoundError as error:
            raise UsageError(str(error)) from None
        except OSError:
            # Either folder can do without the other only while the order of the checkpoints is still known.
            if not (options.fallback and options.dir in self._next_identities):
                raise
            run = Run(place)
        else:
            if options.fallback:
                self._next_identities[options.dir] = _next_identity(run)
        self.last_good = run.last_good
        if run.is_one_checkpoint:
            raise UsageError(
                f"{options.dir} is a checkpoint, which is never modified. Save to the run folder above it."
            )
        return run

    def take_identity(self, place: Location) -> Identity:
        identity = _next_identity(self.scan(place))
        if self._options.fallback:
            identity = max(identity, self._next_identities[self._options.dir])
            self._next_identities[self._options.dir] = identity._replace(sequence=identity.sequence + 1)
        return identity

    def folders_to_link_from(self, run: Run, own: Location) -> list[Folder]:
        """The newest checkpoint and the newest full one, here and in reuse_from, and what unfinished saves left."""
        runs = [run]
        if self._options.reuse_from:
            runs.append(Run(self._options.reuse_from))
            if not runs[-1].committed:
                log.warning("reuse_from=%s holds no checkpoint, so nothing is reused from it.", runs[-1].location)
        folders: list[Folder] = []
        for each in runs:
            full = [folder for folder in each.committed if not folder.manifest.partial]
            folders += dict.fromkeys(each.committed[:1] + full[:1])
        return folders + [folder for folder in run.debris if folder.location != own][-_DEBRIS_TO_LINK_FROM:]

    def tidy(self, saved: Location, written: int) -> None:
        """Moves the pin and prunes. The checkpoint is safe by now, so nothing here may fail the save."""
        place, label, retention = saved.parent, self._options.pin_label, self._options.retention
        try:
            run = self.scan(place)
            mine = next((folder for folder in run.committed if folder.location == saved), None)
            if mine and label:
                move_pin(run, label, mine)
                run = self.scan(place)
            surplus = retention.surplus(run)
            if retention.rests_on_older(run, surplus):
                surplus = retention.proven_surplus(run, self._workspace)
            gone = {folder for folder in (*clearable_debris(run), *surplus) if claims.delete(folder)}
            run.committed = [folder for folder in run.committed if folder not in gone]
            space.warn_if_next_will_not_fit(run, place, written, retention)
        except (OSError, ShardckptError) as error:
            log.warning("The checkpoint is saved, but pruning %s failed: %s", self._options.dir, error)


def _next_identity(run: Run) -> Identity:
    return Identity(run.next_sequence, run.committed[0].manifest.run if run.committed else os.urandom(16).hex())
