"""Finds a model by its name on the Hugging Face Hub."""

import re
from functools import partial
from pathlib import Path

from shardckpt.conversion.extras import is_an_extra
from shardckpt.conversion.readers.huggingface import CONFIG_FILES, WEIGHT_FILES, files_of
from shardckpt.errors import NotFoundError
from shardckpt.storage.location import Location, PathLike, locate
from shardckpt.text import log, printable

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def folder_or_download(model: PathLike) -> Location:
    """As for from_pretrained, a text that names nothing here is a name on the Hub."""
    location = locate(model)
    if not isinstance(model, str) or not _NAME.fullmatch(model) or location.stat():
        return location
    try:
        return _downloaded(model)
    except Exception as error:  # the Hub's client raises whatever its HTTP library does
        cause = printable(str(error).strip().partition("\n")[0])
        raise NotFoundError(f"{model} is no folder here, and could not be had from the Hub: {cause}") from error


def _downloaded(name: str) -> Location:
    """Only its configs, its tokenizer and one set of weights, as a repository often has them in several formats."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    folder = Path(hf_hub_download(name, CONFIG_FILES["config"])).parent
    fetch = partial(hf_hub_download, name)
    for extra in _files_of(name):
        if is_an_extra(extra) or extra.endswith(".py"):
            fetch(extra)
    for first in WEIGHT_FILES:
        try:
            fetch(first)
        except EntryNotFoundError:
            continue
        for file in files_of(locate(folder), first).values():
            fetch(file.name)
        break
    return locate(folder)


def _files_of(name: str) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(name)
    except Exception:  # offline, where downloads come from the cache too
        log.info("The Hub does not list %s, so only its files in the cache come along.", name)
        return []
