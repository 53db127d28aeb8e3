"""Each kind of container, as a function from named entries."""

from argparse import Namespace
from collections import namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace

RECORDS = {
    "dict": dict,
    "list": lambda **entries: list(entries.values()),
    "tuple": lambda **entries: tuple(entries.values()),
    "dataclass": lambda **entries: make_dataclass("Job", entries)(**entries),
    "frozen dataclass": lambda **entries: make_dataclass("Job", entries, frozen=True)(**entries),
    "named tuple": lambda **entries: namedtuple("Job", entries)(**entries),
    "namespace": Namespace,
    "simple namespace": SimpleNamespace,
}
