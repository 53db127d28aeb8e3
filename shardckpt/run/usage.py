"""How much room a run takes, where its checkpoints share files through hard links."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardckpt.format import names
from shardckpt.run.folders import Checkpoint


class Usage(NamedTuple):
    total: int
    freed: list[int]  # by deleting each checkpoint alone


def usage_of(checkpoints: Sequence[Checkpoint]) -> Usage:
    """In a bucket every file is a copy of its own."""
    sizes: dict[object, int] = {}
    freed = []
    outers = Counter(each.path.parent for each in checkpoints if isinstance(each.path, Path))
    for each in checkpoints:
        if not isinstance(each.path, Path):
            sizes[each.path] = each.size
            freed.append(each.size)
            continue
        # A Trainer's small files go with the last checkpoint beside them.
        takes_the_rest = names.parse_trainer_folder(each.path.parent.name) is not None and outers[each.path.parent] == 1
        files = list(_files_below(each.path.parent if takes_the_rest else each.path))
        sizes.update(((file.st_dev, file.st_ino), file.st_size) for file in files)
        freed.append(sum(file.st_size for file in files if file.st_nlink == 1))
    return Usage(sum(sizes.values()), freed)


def _files_below(folder: Path) -> Iterator[os.stat_result]:
    """Of a link, only the link would go."""
    for parent, _, files in () if folder.is_symlink() else os.walk(folder):
        for name in files:
            with suppress(OSError):
                yield os.lstat(os.path.join(parent, name))
