"""What pushing a `checkpoint-N` to the Hub takes, beside the stock Trainer's own code."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub

from shardckpt.format import names
from shardckpt.run.trainer.stock import EXPORTED, is_note

_IN_THE_REPOSITORY = "last-checkpoint"


@contextmanager
def files_alone(folder: Path) -> Iterator[Path]:
    """The folder without our checkpoint. A subclass may copy whatever it does not know to the top of the output."""
    with tempfile.TemporaryDirectory() as temporary:
        (view := Path(temporary, folder.name)).mkdir()
        for entry in folder.iterdir():
            if not (names.parse_folder(entry.name) or is_note(entry.name) or entry.name == EXPORTED):
                (view / entry.name).symlink_to(entry.absolute(), entry.is_dir())
        yield view


def delete_older_after(upload: Future[Any], folder: Path, repository: Any, arguments: Any) -> Future[None]:
    """Each push overwrites the stock Trainer's files, but our checkpoint has a new name every time."""
    api, pushed = huggingface_hub.HfApi(token=arguments.hub_token), {entry.name for entry in folder.iterdir()}
    where = {"repo_id": repository, "revision": arguments.hub_revision}
    step = names.parse_trainer_folder(folder.name) or 0

    def delete_older() -> None:
        upload.result()
        for entry in api.list_repo_tree(path_in_repo=_IN_THE_REPOSITORY, **where):
            name = entry.path.rpartition("/")[2]
            if name not in pushed and names.parse_folder(name) and int(name.split("-")[1]) <= step:
                api.delete_folder(entry.path, commit_message=f"Remove {name}", **where)

    return api.run_as_future(delete_older)
