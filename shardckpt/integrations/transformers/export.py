"""Streams a committed checkpoint's weights into its `checkpoint-N`, where `from_pretrained` looks for them."""

import errno
import os
from functools import partial
from pathlib import Path

from shardckpt.api.session import current_session
from shardckpt.conversion.edits.model_parts import keep_whole_tensors
from shardckpt.conversion.peft_adapter import WEIGHT_FILES
from shardckpt.conversion.readers.checkpoint import read_checkpoint
from shardckpt.conversion.source import WantedCopies
from shardckpt.conversion.writers.output import Append, Output, place
from shardckpt.errors import UnsupportedError
from shardckpt.format.beside import Beside
from shardckpt.format.digests import new_hash
from shardckpt.format.trees import tensors_in
from shardckpt.format.values import TensorLeaf
from shardckpt.host.workers import Progress
from shardckpt.integrations.transformers.stand_ins import Layout
from shardckpt.run import space
from shardckpt.run.listing import Run
from shardckpt.run.scanning import Scanner
from shardckpt.run.selectors import one_checkpoint
from shardckpt.run.trainer.stock import EXPORTED
from shardckpt.state.target import MODEL
from shardckpt.storage.access import audience_of
from shardckpt.storage.location import locate
from shardckpt.text import some_of


def export(checkpoint: Path | str, layout: Layout, check_space: bool) -> Beside:
    """Returns the digests of the files, which are durable by then. It replaces none that is there."""
    folder = one_checkpoint(Run(locate(checkpoint), scanner=Scanner(closely=False)), None)
    source = read_checkpoint(folder.open(current_session().workspace), WantedCopies(rank=0))
    keep_whole_tensors(source)
    entries, root = source.tree[MODEL], folder.location.parent
    weights = {name: entry for name, entry in entries.items() if isinstance(entry, TensorLeaf)}
    if odd := [name for name, entry in entries.items() if name not in weights and any(tensors_in(entry))]:
        raise UnsupportedError(f"{some_of(odd, 3)} cannot go into a safetensors file.")

    files = layout(weights)
    is_an_adapter = all(name.endswith(WEIGHT_FILES) for name in files)
    if (source.base_digests and not is_an_adapter) or any((root / name).stat() for name in files):
        return {}
    files = {EXPORTED: Output(0, lambda *_: None), **files}
    if check_space and space.is_short(root, sum(output.tensor_bytes for output in files.values())):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    digests: dict[str, tuple[int, bytes]] = {}

    def write_and_hash(name: str, append: Append, progress: Progress) -> None:
        size, state = 0, new_hash()

        def both(data: bytes | memoryview) -> None:
            nonlocal size
            size += len(data)
            state.update(data)
            append(data)

        files[name].write(both, progress)
        digests[name] = size, state.digest()

    hashed = {name: Output(output.tensor_bytes, partial(write_and_hash, name)) for name, output in files.items()}
    place(root, hashed, None, audience_of([]))
    return digests
