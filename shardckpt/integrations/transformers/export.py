"""Streams a committed checkpoint's weights into its `checkpoint-N`, where `from_pretrained` looks for them."""

import errno
import io
import os
from functools import partial
from pathlib import Path

import torch

from shardckpt.api.session import current_session
from shardckpt.conversion.edits.model_parts import keep_whole_tensors
from shardckpt.conversion.peft_adapter import WEIGHT_FILES
from shardckpt.conversion.readers.checkpoint import read_checkpoint
from shardckpt.conversion.source import WantedCopies
from shardckpt.conversion.writers.output import Append, Files, Output, place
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
from shardckpt.run.trainer.stock import EXPORTED, holds_a_model
from shardckpt.state.target import MODEL
from shardckpt.storage.access import audience_of
from shardckpt.storage.location import Location, locate
from shardckpt.text import some_of

# Finding weights and no optimizer.pt, the stock Trainer would go on with a fresh optimizer, and say nothing. So it also
# finds a generator's state that `random.setstate` refuses, with this text in its error.
_STOCK_GENERATOR_FILES = ("rng_state.pth", "rng_state_0.pth")
_NOT_FOR_THE_STOCK_TRAINER = (
    "[shardckpt has saved this checkpoint, and the stock Trainer cannot read its optimizer. Use the Trainer of "
    "shardckpt.integrations.transformers, or run `shardckpt convert --to trainer`.]"
)


def export(checkpoint: Path | str, layout: Layout | None, has_optimizer: bool, check_space: bool) -> Beside:
    """Returns the digests of the files, which are durable by then. It replaces none that is there."""
    root = locate(checkpoint).parent
    present = root.list()
    files = _weight_files(checkpoint, layout) if layout else {}
    looks_resumable = has_optimizer and (files or holds_a_model(present))
    if looks_resumable and present.keys().isdisjoint(_STOCK_GENERATOR_FILES):
        files |= dict.fromkeys(_STOCK_GENERATOR_FILES, Output(0, _write_the_refusal))
    if check_space and files and space.is_short(root, sum(output.tensor_bytes for output in files.values())):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return _place_and_hash(root, files) if files else {}


def _weight_files(checkpoint: Path | str, layout: Layout) -> Files:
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
    return {EXPORTED: Output(0, lambda *_: None), **files}


def _write_the_refusal(append: Append, _: Progress) -> None:
    torch.save({"python": (_NOT_FOR_THE_STOCK_TRAINER,)}, buffer := io.BytesIO())
    append(buffer.getvalue())


def _place_and_hash(root: Location, files: Files) -> Beside:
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
