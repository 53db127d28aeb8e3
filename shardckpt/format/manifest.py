"""The manifest: the file whose validity commits a checkpoint."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from shardckpt.errors import DamagedError, UnsupportedError
from shardckpt.format import bulk, copies, envelope, limits, names
from shardckpt.format.beside import Beside, parse_beside
from shardckpt.format.boxes import Box, Shape, checked_shape, tiles, whole
from shardckpt.format.digests import ALGORITHM, digest
from shardckpt.format.dtypes import DTYPES
from shardckpt.format.envelope import natural, typed
from shardckpt.format.values import Path, decode
from shardckpt.text import some_of

COMPRESSION = "zstd-planes"
FEATURES = frozenset((COMPRESSION, copies.FEATURE, bulk.FEATURE))
TRAINABLE_ONLY = "trainable-only"
SALVAGED = "salvaged"
MODULE = "module"
OPTIMIZER = "optimizer"
Metrics = Mapping[str, int | float]
_OPTIONAL_FIELDS = ("metrics", "nan", "home", "unequal", "own_copies", "turned", "infinite", "saved_for", "beside")
UNEQUAL_NAMES = 3
TURNED_NAMES = 1000
_NAME_CHARACTERS = 300


class Use(IntEnum):
    """What a tensor is to a run, which says how much it matters that it is not finite."""

    VALUE = 0
    BUFFER = 1
    WEIGHT = 2
    OPTIMIZER_STATE = 3


@dataclass(frozen=True)
class Manifest:
    run: str
    sequence: int
    step: int | None
    created: float
    partial: str | None
    requires: tuple[str, ...]
    shard_size: int
    indexes: tuple[str, ...]  # by rank
    files: dict[str, int]  # every shard and index, with its size
    contents: bytes  # packed apart, so that listing a run need not parse it
    metrics: Metrics = field(default_factory=dict)
    nan: bool = False  # a tensor has turned: it holds NaN, or Inf that it has not had from the start
    home: str | None = None  # the run folder that it was meant for, where it went to the fallback
    unequal: tuple[str, ...] = ()  # a few of the weights whose copies differed between ranks
    own_copies: bool = False  # only in older checkpoints: see checkpoint/older.py
    turned: Mapping[str, int] = field(default_factory=dict)  # those tensors, the highest Use first
    infinite: tuple[str, ...] = ()  # the tensors that have had Inf from the start
    saved_for: bytes = b""  # the digest of its run folder's path, or empty where it is not recorded
    beside: Beside = field(default_factory=dict)

    @property
    def worst_turned(self) -> int | None:
        """The highest Use. Where no names are recorded, only weights were looked at."""
        return max(self.turned.values(), default=Use.WEIGHT) if self.nan else None

    @property
    def identity(self) -> bytes:
        """The same for a checkpoint and its copies, whatever their places in their runs."""
        return digest(envelope.pack((self.run, self.created, self.indexes)), self.contents)

    def to_bytes(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if value or name not in _OPTIONAL_FIELDS}
        return envelope.seal(envelope.MANIFEST_MAGIC, {"digest": ALGORITHM, **fields})

    def has_unknown_dtype(self) -> bool:
        """The one sign of a newer release that a listing does not see."""
        with suppress(DamagedError, UnsupportedError), envelope.parsing("manifest"):
            return not {typed(record[0], str) for record in envelope.unpack(self.contents)["tensors"]} <= DTYPES.keys()
        return False

    @classmethod
    def parse(cls, data: bytes, file: object) -> "Manifest":
        return cls.of(envelope.unseal(envelope.MANIFEST_MAGIC, data, file), file)

    @classmethod
    def of(cls, fields: dict[str, Any], file: object) -> "Manifest":
        with envelope.parsing(file):
            requires = _parse_requires(fields)
            files, indexes = _parse_files(fields)
            if not 0 <= typed(fields["created"], float) < 1 << 36 or natural(fields["sequence"]) not in limits.STEPS:
                raise ValueError("its time or sequence is out of range")
            return cls(
                run=typed(fields["run"], str),
                sequence=fields["sequence"],
                step=None if fields["step"] is None else natural(fields["step"]),
                created=fields["created"],
                partial=None if fields["partial"] is None else typed(fields["partial"], str),
                requires=requires,
                shard_size=natural(fields["shard_size"]),
                indexes=indexes,
                files=files,
                contents=typed(fields["contents"], bytes),
                metrics=_parse_metrics(fields.get("metrics", {})),
                nan=typed(fields.get("nan", False), bool),
                home=None if fields.get("home") is None else typed(fields["home"], str),
                unequal=_parse_unequal(fields.get("unequal", ())),
                own_copies=typed(fields.get("own_copies", False), bool),
                turned={typed(name, str): natural(use) for name, use in typed(fields.get("turned", {}), dict).items()},
                infinite=tuple(typed(name, str) for name in typed(fields.get("infinite", ()), tuple)),
                saved_for=typed(fields.get("saved_for", b""), bytes),
                beside=parse_beside(fields.get("beside", {})),
            )


def _parse_requires(fields: dict[str, Any]) -> tuple[str, ...]:
    requires = tuple(typed(feature, str) for feature in typed(fields["requires"], tuple))
    if unknown := {*requires, typed(fields["digest"], str)} - FEATURES - {ALGORITHM}:
        raise UnsupportedError(f"It needs {some_of(sorted(unknown))}, which this shardckpt lacks. Upgrade it.")
    return requires


def _parse_files(fields: dict[str, Any]) -> tuple[dict[str, int], tuple[str, ...]]:
    """The size of each file, and which of them are the ranks' indexes."""
    files = {name: natural(size) for name, size in typed(fields["files"], dict).items()}
    indexes = typed(fields["indexes"], tuple)
    if not all(map(names.is_content, files)):
        raise ValueError("it names a file that is neither a shard nor an index")
    if not indexes or not all(name in files and name.endswith(names.INDEX_SUFFIX) for name in indexes):
        raise ValueError("an index is not among its files")
    return files, indexes


def saved_for(run_folder: str) -> bytes:
    """Not the path itself, which would travel with every copy."""
    return digest(run_folder.encode(errors="replace"))


def with_fields(data: bytes, **changes: object) -> bytes:
    """A manifest for another place. None leaves a field out, and those that this release does not know are kept."""
    fields = envelope.unseal(envelope.MANIFEST_MAGIC, data, names.MANIFEST) | changes
    kept = {name: value for name, value in fields.items() if changes.get(name, True) is not None}
    return envelope.seal(envelope.MANIFEST_MAGIC, kept)


def later_metrics_bytes(metrics: Metrics) -> bytes:
    return envelope.seal(envelope.METRICS_MAGIC, {"metrics": dict(metrics)})


def parse_later_metrics(data: bytes, file: object) -> Metrics:
    fields = envelope.unseal(envelope.METRICS_MAGIC, data, file)
    with envelope.parsing(file):
        return _parse_metrics(fields["metrics"])


def _parse_metrics(data: object) -> Metrics:
    metrics = typed(data, dict)
    limits.enforce("Its number of metrics", len(metrics), limits.METRICS)
    for name, value in metrics.items():
        limits.enforce("The length of a metric's name", len(typed(name, str)), limits.METRIC_NAME_CHARACTERS)
        if type(value) not in (int, float):
            raise ValueError("a metric is no number")
    return metrics


def _parse_unequal(data: object) -> tuple[str, ...]:
    """They are only examples for a warning, so what is too much is cut and not refused."""
    return tuple(typed(name, str)[:_NAME_CHARACTERS] for name in typed(data, tuple)[:UNEQUAL_NAMES])


class Summary(NamedTuple):
    """What ordering, choosing and pruning need of a manifest. It is small, however large that is."""

    digest: bytes
    run: str
    sequence: int
    step: int | None
    home: str | None
    created: float | None = None
    partial: str | None = None
    ranks: int | None = None
    size: int = 0  # of the whole checkpoint
    metrics: Metrics = {}
    nan: bool = False
    unequal: tuple[str, ...] = ()
    needs_upgrade: str | None = None  # why only the first five fields are known
    worst_turned: int | None = None
    saved_for: bytes = b""
    file_count: int = 0
    turned_count: int = 0

    @property
    def has_diverged(self) -> bool:
        """Whether weights or optimizer state have turned, so that training cannot go on from it."""
        return (self.worst_turned or 0) >= Use.WEIGHT


def summarize(data: bytes, file: object) -> tuple[Summary, dict[str, int]]:
    """With the sizes of its files. It raises UnsupportedError only where not even its place in the run can be read."""
    fields = envelope.unseal(envelope.MANIFEST_MAGIC, data, file)
    try:
        manifest = Manifest.of(fields, file)
    except UnsupportedError as error:
        run, sequence, step, home = map(fields.get, ("run", "sequence", "step", "home"))
        if type(run) is not str or type(sequence) is not int or sequence not in limits.STEPS:
            raise
        step = step if type(step) is int else None
        home = home if type(home) is str else None
        return Summary(digest(data), run, sequence, step, home, needs_upgrade=str(error)), {}
    summary = Summary(
        digest=digest(data),
        run=manifest.run,
        sequence=manifest.sequence,
        step=manifest.step,
        home=manifest.home,
        created=manifest.created,
        partial=manifest.partial,
        ranks=len(manifest.indexes),
        size=sum(manifest.files.values()) + len(data),
        metrics=manifest.metrics,
        nan=manifest.nan,
        unequal=manifest.unequal,
        worst_turned=manifest.worst_turned,
        saved_for=manifest.saved_for,
        turned_count=len(manifest.turned) or (TURNED_NAMES if manifest.nan else 0),
        file_count=len(manifest.files),
    )
    return summary, manifest.files


class Layout(NamedTuple):
    """Which rank wrote which box of a tensor. Tensors that are split alike share one."""

    shape: Shape
    boxes: tuple[tuple[int, Box], ...]


class TensorRecord(NamedTuple):
    dtype: str
    layout: Layout
    device: str
    sharded: bool


class Role(NamedTuple):
    """Marks a subtree as a module's or an optimizer's state."""

    kind: str
    details: dict[str, Any]


def packed_contents(fields: dict[str, bytes]) -> bytes:
    """That field of the manifest: a small msgpack map, put together from values that are packed already."""
    contents = bytes([0x80 + len(fields)]) + b"".join(envelope.pack(name) + value for name, value in fields.items())
    envelope.require_room(contents)
    return contents


def parse_dtype(name: object) -> str:
    if typed(name, str) not in DTYPES:
        raise UnsupportedError(f"It holds the dtype {name!r}, which this shardckpt lacks. Upgrade it.")
    return str(name)


def parse_tensors(contents: dict[str, Any], ranks: int) -> list[TensorRecord]:
    limits.enforce("Its number of tensors", len(contents["tensors"]), limits.TENSORS)
    layouts = [_parse_layout(shape, boxes, ranks) for shape, boxes in contents["layouts"]]
    return [
        TensorRecord(parse_dtype(dtype), layouts[natural(layout)], typed(device, str), typed(sharded, bool))
        for dtype, layout, device, sharded in contents["tensors"]
    ]


def _parse_layout(shape: Any, entries: Any, ranks: int) -> Layout:
    layout = Layout(
        checked_shape(shape),
        tuple((natural(rank), Box(checked_shape(offset), checked_shape(size))) for rank, offset, size in entries),
    )
    if any(rank >= ranks for rank, _ in layout.boxes):
        raise ValueError("a layout names a rank that has no index")
    if not tiles([box for _, box in layout.boxes], whole(layout.shape)):
        raise ValueError("a layout does not cover its tensor exactly")
    return layout


def parse_roles(data: Any, tensor_at: Callable[[int], Any]) -> dict[Path, Role]:
    roles = typed(decode(data, tensor_at), dict)
    return {typed(path, tuple): Role(typed(kind, str), typed(details, dict)) for path, (kind, details) in roles.items()}
