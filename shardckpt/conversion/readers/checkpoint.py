"""One of our own checkpoints as a source."""

from shardckpt.checkpoint.opened import OpenCheckpoint
from shardckpt.conversion.source import Source
from shardckpt.format import names
from shardckpt.format.manifest import REPLICA
from shardckpt.format.values import ABSENT, OMITTED, PER_RANK, Tagged, leaves, lookup
from shardckpt.loading.selection import whole_tree
from shardckpt.run.stock import STATE_FILE, STATE_KEY, is_note
from shardckpt.storage.location import Location
from shardckpt.text import dotted

CHECKPOINT = "shardckpt checkpoint"


def read_checkpoint(checkpoint: OpenCheckpoint) -> Source:
    manifest = checkpoint.manifest
    source = Source(CHECKPOINT, whole_tree(checkpoint), checkpoint.roles, manifest.step, manifest.partial)
    source.metrics = manifest.metrics
    marks = [(path, leaf) for path, leaf in leaves(checkpoint.tree) if path and type(leaf) is Tagged]
    source.base_digests = {path: mark.value for path, mark in marks if mark.kind == OMITTED}
    replicas = {path for path, role in checkpoint.roles.items() if role.kind == REPLICA}
    source.own_to_ranks = [
        f"which rank gets which {dotted(path)}" for path, mark in marks if mark == PER_RANK and path not in replicas
    ]
    if checkpoint.ranks == 1:
        source.generators = checkpoint.generators(0)
    else:
        source.own_to_ranks.append("each rank's random generators")
    source.generators_by_rank = lambda: [checkpoint.generators(rank) for rank in range(checkpoint.ranks)]
    if lookup(checkpoint.tree, (STATE_KEY,)) is not ABSENT:
        source.small_files = _small_files(checkpoint.folder.parent)
    return source


def _small_files(folder: Location, prefix: str = "", depth: int = 4) -> dict[str, Location]:
    """By their paths in a Trainer's `checkpoint-N`, less the state file, of which the checkpoint has the original."""
    files = {}
    for name, entry in folder.list().items() if prefix or (folder / STATE_FILE).stat() else ():
        if not entry.is_folder and prefix + name != STATE_FILE and not is_note(name):
            files[prefix + name] = folder / name
        elif entry.is_folder and depth and not names.parse_folder(name) and not (folder / name).is_link:
            files |= _small_files(folder / name, f"{prefix}{name}/", depth - 1)
    return files
