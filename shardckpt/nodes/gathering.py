"""The ranks copy a checkpoint from their machines into a shared folder, each the shards of some indexes."""

from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.format import names
from shardckpt.format.manifest import Manifest
from shardckpt.host.workspace import Workspace
from shardckpt.ranks.messages import Message
from shardckpt.ranks.team import Team
from shardckpt.run.folders import Committed, path_below
from shardckpt.saving.draft import Draft, MakeManifest, copy_of
from shardckpt.shards.writing.sources import FileShard
from shardckpt.storage.location import Location
from shardckpt.storage.node_local import Holders


class Offer(Message):
    """The checkpoint that the first rank has chosen."""

    name: str
    step: int | None
    manifest: bytes
    holders: Holders

    @classmethod
    def of(cls, run: Location, folder: Committed) -> "Offer":
        folder.require_all_parts()
        return cls(path_below(run, folder.location), folder.step, folder.manifest_bytes(), folder.location.holders())

    def draft(self, run: Location, team: Team, workspace: Workspace, manifest: MakeManifest) -> Draft[FileShard]:
        folder = run / self.name if self.name else run
        folder.learn_holders(self.holders)
        checkpoint = OpenCheckpoint(folder, Manifest.parse(self.manifest, folder / names.MANIFEST), workspace)
        return copy_of(checkpoint, range(team.rank, checkpoint.ranks, team.size), manifest)
