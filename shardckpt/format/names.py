"""Builds and parses every name that shardckpt gives a file or folder."""

import re
from typing import NamedTuple

MANIFEST = "manifest"
INCOMPLETE = "incomplete"
DAMAGED = "damaged"
COMMITTED = "committed"
COPIED = "copied"
AMENDMENT = "amendment"
BESIDE = "beside"  # a folder
PIN_PREFIX = "pin-"
READER_PREFIX = "reader-"  # before the name of an owner
METRICS_PREFIX = "metrics-"
PROBE_PREFIX = "probe-"  # before the name of an owner, in a run's folder
RUN_PREFIX = "run-"  # before a run's id, in its folder
SHARD_SUFFIX = ".safetensors"
INDEX_SUFFIX = ".index"
CONTENT_SUFFIXES = (SHARD_SUFFIX, INDEX_SUFFIX)

_FIXED = (MANIFEST, INCOMPLETE, DAMAGED, COMMITTED, COPIED, AMENDMENT, BESIDE)
_FOLDER = re.compile(r"(step|save)-([0-9]{8,19})(?:-([0-9]{1,9}))?")
_TRAINER_FOLDER = re.compile(r"checkpoint-([0-9]{1,18})")
_CONTENT = re.compile(r"[0-9a-f]{32}\.(safetensors|index)")
_OWNER = re.compile(r"owner-([0-9a-f]{16})-([0-9]{1,9})-([0-9a-f]{16})")
_METRICS = re.compile(METRICS_PREFIX + r"[0-9a-f]{24}")
_PART = re.compile(r"part-([1-9][0-9]{0,6})-of-([1-9][0-9]{0,6})")
_RUN = re.compile(RUN_PREFIX + r"[0-9a-f]{32}")
_PIN = re.compile(PIN_PREFIX + r"[A-Za-z0-9_-]{1,64}")


class FolderName(NamedTuple):
    step: int | None
    repeat: int


class Owner(NamedTuple):
    """The process that is writing or deleting a folder."""

    machine: str
    pid: int
    nonce: str

    @property
    def name(self) -> str:
        return f"owner-{self.machine}-{self.pid}-{self.nonce}"


def folder_name(step: int | None, sequence: int, repeat: int) -> str:
    stem = f"save-{sequence:08d}" if step is None else f"step-{step:08d}"
    return stem if repeat == 1 else f"{stem}-{repeat}"


def parse_folder(name: str) -> FolderName | None:
    match = _FOLDER.fullmatch(name)
    return FolderName(int(match[2]) if match[1] == "step" else None, int(match[3] or 1)) if match else None


def trainer_folder(step: int | None) -> str:
    return f"checkpoint-{step}"


def parse_trainer_folder(name: str) -> int | None:
    match = _TRAINER_FOLDER.fullmatch(name)
    return int(match[1]) if match else None


def parse_owner(name: str) -> Owner | None:
    match = _OWNER.fullmatch(name)
    return Owner(match[1], int(match[2]), match[3]) if match else None


def is_content(name: str) -> bool:
    """Whether this is the name of a shard or an index."""
    return _CONTENT.fullmatch(name) is not None


def is_pin(name: str) -> bool:
    return _PIN.fullmatch(name) is not None


def parse_reader(name: str) -> Owner | None:
    return parse_owner(name.removeprefix(READER_PREFIX)) if name.startswith(READER_PREFIX) else None


def parse_probe(name: str) -> Owner | None:
    return parse_owner(name.removeprefix(PROBE_PREFIX)) if name.startswith(PROBE_PREFIX) else None


def part(number: int, count: int) -> str:
    return f"part-{number}-of-{count}"


def parse_part(name: str) -> tuple[int, int] | None:
    match = _PART.fullmatch(name)
    return (int(match[1]), int(match[2])) if match else None


def is_run_note(name: str) -> bool:
    return _RUN.fullmatch(name) is not None


def is_metrics(name: str) -> bool:
    return _METRICS.fullmatch(name) is not None


def is_ours(name: str) -> bool:
    is_a_note = name in _FIXED or is_pin(name) or is_metrics(name)
    return is_content(name) or is_a_note or bool(parse_owner(name) or parse_reader(name) or parse_part(name))
