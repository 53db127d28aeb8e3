"""Judges a single file by its content."""

import io
from contextlib import suppress

from shardckpt.conversion.readers import pt
from shardckpt.conversion.readers.pickle_graph import read_pickle
from shardckpt.conversion.readers.safetensors import is_safetensors, read_safetensors
from shardckpt.conversion.regions import Region
from shardckpt.conversion.source import Source
from shardckpt.errors import DamagedError, UnsupportedError

_NO_CHECKPOINT = {
    b"version https://git-lfs": "a Git LFS pointer, not the file that it points to. Run `git lfs pull`",
    b"<!doctype": "a web page, probably of a login or an error. Download the file again from its direct link",
    b"<html": "a web page, probably of a login or an error. Download the file again from its direct link",
    b"<?xml": "an XML document, probably a server's error. Download the file again",
    bytes(32): "zeros at its start: its data never reached the disk. Use another checkpoint",
}
_OTHER_FORMATS = {
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"SHRDCKP": "part of a checkpoint. Pass the folder that holds it",
    b"GGUF": "a GGUF file, which is not supported",
    b"{": "a JSON file. Pass the folder that holds it",
    b"\x80": "a pickle that torch.save did not write. If you trust it, unpickle it and use torch.save",
}


def read_file(file: Region) -> Source:
    head = file.read(512)
    if not head:
        raise DamagedError(f"{file.file} is empty: the save or download that made it wrote nothing. Use another copy.")
    if head.startswith(pt.ZIP_MAGIC):
        return pt.read_zip(file)
    if is_safetensors(head):
        return read_safetensors(file)
    with suppress(ValueError, LookupError, AttributeError, TypeError):
        if read_pickle(io.BytesIO(head)) == pt.LEGACY_MAGIC:
            return pt.read_legacy(file)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for start, what in _NO_CHECKPOINT.items():
        if text.startswith(start):
            raise DamagedError(f"{file.file} holds {what}.")
    if head[257:262] == b"ustar":
        raise UnsupportedError(
            f"{file.file} is a tar archive. Unpack it. If an early torch wrote it, load and save it with torch."
        )
    what = next(
        (what for start, what in _OTHER_FORMATS.items() if head.startswith(start)),
        "neither a torch file nor safetensors",
    )
    raise UnsupportedError(f"{file.file} is {what}.")


def read_whole_file(file: Region) -> Source:
    """For one of a folder's files, whose damage is the folder's."""
    source = read_file(file)
    if source.problem:
        raise DamagedError(source.problem)
    return source
