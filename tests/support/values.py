"""A plain value of every kind that the codec takes."""

import argparse
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import torch

VALUES = {
    1: "an integer key",
    "1": "a text key",
    "a.b": {"c": 1},
    "a": {"b.c": 2},
    (1, "x"): None,
    "tuple": (1, (2, [3])),
    "set": {1, "two", (3,)},
    "frozen": frozenset({1.5}),
    "counter": Counter("abca"),
    "ordered": OrderedDict(z=1, a=2),
    "default": defaultdict(list, a=[1]),
    "deque": deque([1, 2], maxlen=5),
    "bytes": b"\x00\xff",
    "bytearray": bytearray(b"ab"),
    "floats": [float("inf"), -0.0, float("nan"), 1e-320],
    "integers": [2**127 + 1, -(2**127), 2**64 - 1, -(2**63), True],
    "complex": 1 + 2j,
    "range": range(1, 10, 3),
    "numpy": [np.float32(1.5), np.int64(-3), np.bool_(True), np.str_("é"), np.datetime64("2020-01-02")],
    "arrays": [np.arange(6).reshape(2, 3).T, np.zeros((0, 2)), np.array(3.0), np.linspace(0, 1, 5000, dtype=">f4")],
    "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])],
    "path": pathlib.Path("/a/b"),
    "arguments": argparse.Namespace(lr=0.1, name="x"),
    "empty": [{}, [], (), ""],
    "text": "naïve \x1b[31m 日本",
}
