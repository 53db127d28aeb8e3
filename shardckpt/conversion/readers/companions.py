"""The files that lie beside a folder's weights. Those that are known are read, and all others are listed."""

import json
from collections.abc import Iterable

from shardckpt.conversion import peft_adapter
from shardckpt.conversion.extras import model_extras
from shardckpt.conversion.readers import huggingface
from shardckpt.conversion.readers.single_file import read_whole_file
from shardckpt.conversion.regions import Region
from shardckpt.conversion.small_files import read_json
from shardckpt.conversion.source import Source, step_in
from shardckpt.conversion.tensors import file_tensors
from shardckpt.format.trees import tensors_in
from shardckpt.run.trainer.stock import STATE_FILE
from shardckpt.storage.location import Location

_STATE_FILES = ("optimizer.pt", "scheduler.pt", "scaler.pt", "optimizer.bin", "scheduler.bin")
_MEGATRON_FILE = "common.pt"
# They only say where the tensors are, or hold parts of them.
_STRUCTURE = ("latest", ".metadata", "zero_to_fp32.py", "zero_to_torch.py")
_STRUCTURE_ENDINGS = ("_model_states.pt", "_optim_states.pt", ".distcp")


def add_trainer_files(source: Source, folder: Location, names: list[str]) -> None:
    details = source.details(("model",))
    read = huggingface.read_configs(folder, names, details)
    if peft_adapter.CONFIG in names:
        read.append(peft_adapter.CONFIG)
        if "adapters" not in details:
            details["adapters"] = {peft_adapter.DEFAULT: json.dumps(read_json(folder / peft_adapter.CONFIG))}
    for name in _STATE_FILES:
        if name in names and (key := name.partition(".")[0]) not in source.tree:
            source.tree[key] = read_whole_file(Region.whole(folder / name)).tree
            read.append(name)
    if source.step is None and STATE_FILE in names:
        source.step = step_in(read_json(folder / STATE_FILE), "global_step")
    source.small_files = model_extras(folder, names)
    list_unread(source, folder, names, [*read, *(name.partition("/")[0] for name in source.small_files)])


def add_dcp_files(source: Source, folder: Location, names: list[str]) -> Source:
    """Megatron keeps whatever is not split over ranks in a file of its own."""
    read = []
    if _MEGATRON_FILE in names and "common" not in source.tree:
        source.tree["common"] = read_whole_file(Region.whole(folder / _MEGATRON_FILE)).tree
        source.step = step_in(source.tree["common"], "iteration")
        read.append(_MEGATRON_FILE)
    return list_unread(source, folder, names, read)


def list_unread(source: Source, folder: Location, names: list[str], read: Iterable[str] = ()) -> Source:
    files = {part.region.file for _, tensor in tensors_in(source.tree) for part in file_tensors(tensor)}
    used = files | {file.parent for file in files}
    known = {*read, *source.files, *_STRUCTURE}
    source.left_out += [
        name
        for name in names
        if name not in known and not name.endswith(_STRUCTURE_ENDINGS) and folder / name not in used
    ]
    return source
