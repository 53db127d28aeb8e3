"""Reads PEFT adapter folders, and gives their tensors the names that they have in a live model."""

import json
import re
from collections import OrderedDict
from typing import Any

from shardckpt.conversion.peft_adapter import (
    CONFIG,
    DEFAULT,
    MAGNITUDE,
    SLOT,
    WEIGHT_FILES,
    adapter_part,
    require_known_kind,
)
from shardckpt.conversion.readers.huggingface import read_weights
from shardckpt.conversion.small_files import read_json
from shardckpt.conversion.source import Source
from shardckpt.errors import DamagedError
from shardckpt.format.manifest import TRAINABLE_ONLY
from shardckpt.storage.location import Location

_IN_FILE = re.compile(rf"(.*\.{SLOT})(\..*)?")


def adapter_folders(folder: Location) -> dict[str, Location]:
    """PEFT keeps the default adapter in the folder itself, and each other one in a folder of its name."""
    entries = folder.list()
    inner = {
        name: folder / name for name, entry in sorted(entries.items()) if entry.is_folder and "checkpoint-" not in name
    }
    default = {DEFAULT: folder} if CONFIG in entries else {}
    return default | {name: each for name, each in inner.items() if (each / CONFIG).stat()}


def read_adapters(folders: dict[str, Location]) -> Source:
    weights: dict[str, Any] = OrderedDict()
    source = Source("PEFT adapter", {"model": weights}, partial=TRAINABLE_ONLY)
    details = source.details(("model",))
    details.update(adapters={}, resized=[])
    for name, folder in folders.items():
        config = read_json(folder / CONFIG)
        require_known_kind(config)
        details["adapters"][name] = json.dumps(config)
        file = next((folder / file for file in WEIGHT_FILES if (folder / file).stat()), None)
        if file is None:
            raise DamagedError(f"{folder / WEIGHT_FILES[0]} is missing.")
        for key, tensor in read_weights(file, details).items():
            live = _live_key(key, name, config)
            weights[live] = tensor
            if not adapter_part(live):
                details["resized"].append(live)
    return source


def _live_key(key: str, adapter: str, config: dict[str, Any]) -> str:
    if match := _IN_FILE.fullmatch(key):
        return f"{match[1]}.{adapter}{match[3] or ('.weight' if match[2] == MAGNITUDE else '')}"
    parts, copied = key.split("."), config.get("modules_to_save")
    if "original_module" in parts:  # PEFT also saves a resized embedding that it has copied
        return key
    endings = tuple(map(str, copied)) if isinstance(copied, list) else ()
    for end in range(1, len(parts)):
        if ".".join(parts[:end]).endswith(endings):
            return ".".join((*parts[:end], "modules_to_save", adapter, *parts[end:]))
    return key
