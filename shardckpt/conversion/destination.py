"""Where a conversion goes: checks the place and the data, and writes a source there in one of the formats."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path as FilePath

from shardckpt.checkpoint.view import Withheld
from shardckpt.conversion.edits.casting import cast_weights
from shardckpt.conversion.edits.lora import keep_adapted_model
from shardckpt.conversion.edits.model_parts import keep_whole_tensors
from shardckpt.conversion.edits.pretrained import as_pretrained, require_whole
from shardckpt.conversion.edits.weights import named_weights, state_dict_of
from shardckpt.conversion.extras import extras_among
from shardckpt.conversion.omissions import omissions
from shardckpt.conversion.privacy import private
from shardckpt.conversion.readers.damage import damage_in
from shardckpt.conversion.source import METADATA, Source
from shardckpt.conversion.writers.huggingface import model_files
from shardckpt.conversion.writers.output import Files, Output, copied_file, publish
from shardckpt.conversion.writers.peft import adapter_files, not_exported
from shardckpt.conversion.writers.pt import refuse_lost_hyperparameters, write_pt
from shardckpt.conversion.writers.run import write_run
from shardckpt.conversion.writers.safetensors import safetensors_file
from shardckpt.conversion.writers.trainer import trainer_files
from shardckpt.errors import DamagedError, UsageError
from shardckpt.format.manifest import SALVAGED
from shardckpt.format.trees import distinct_tensors, leaves, lookup, tensors_in, without
from shardckpt.format.values import Tagged, Tree
from shardckpt.host.workers import ProgressCallback
from shardckpt.run.listing import Run
from shardckpt.saving.options import WriteOptions
from shardckpt.saving.places import Places
from shardckpt.storage.access import Audience
from shardckpt.storage.location import Location, PathLike, locate
from shardckpt.text import dotted, log, some_of

FORMATS = ("run", "pt", "state-dict", "safetensors", "hf", "peft", "dcp", "trainer")
_FOLDER_FORMATS = ("run", "hf", "peft", "dcp", "trainer")
_BY_SUFFIX = {**dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".tar"), "pt"), ".safetensors": "safetensors"}


@dataclass(frozen=True)
class ConvertResult:
    """`objects` were kept as inert data, `lost` could not be salvaged, and `left_out` has no place in the format."""

    path: FilePath | str
    source: str
    to: str
    step: int | None
    bytes_written: int
    bytes_reused: int
    objects: tuple[str, ...]
    lost: tuple[str, ...]
    left_out: tuple[str, ...]


@dataclass(frozen=True)
class Destination:
    location: Location
    format: str
    compress: bool
    force: bool
    progress: ProgressCallback | None
    check_space: bool

    @classmethod
    def of(
        cls,
        dst: PathLike,
        to: str | None,
        compress: bool,
        force: bool,
        progress: ProgressCallback | None,
        check_space: bool = True,
    ) -> "Destination":
        location, named_as_folder = locate(dst), str(dst).endswith(("/", "\\"))
        to = to or ("run" if named_as_folder else _BY_SUFFIX.get(FilePath(location.name).suffix.lower(), "run"))
        if to not in FORMATS:
            raise UsageError(f"--to is one of {', '.join(FORMATS)}, not {to!r}.")
        if compress and to != "run":
            raise UsageError("--compress applies only to a run.")
        return cls(location, to, compress, force, progress, check_space)

    @property
    def holds_any_tree(self) -> bool:
        return self.format in ("run", "pt", "dcp")

    def check_is_free(self, *origins: Location) -> None:
        destination, entry = self.location, self.location.stat()
        if not entry:
            return
        if not entry.is_folder:
            if self.format in _FOLDER_FORMATS:
                raise UsageError(f"{destination} is a file, and the output is a folder. Choose another name.")
            if not self.force:
                raise UsageError(f"{destination} exists. Pass --force to replace it.")
        elif self.format != "run":
            if destination in origins:
                raise UsageError(f"{destination} is the source itself. Choose another folder.")
        elif not self.force and _holds_a_run(destination):
            raise UsageError(f"{destination} already holds a run. Pass --force to add to it as its newest checkpoint.")

    def write(
        self,
        source: Source,
        audience: Audience,
        *,
        is_selection: bool = False,
        salvage: bool = False,
        adapter: str | None = None,
        dtype: str | None = None,
    ) -> ConvertResult:
        to, progress = self.format, self.progress
        omitted = omissions(source, to)
        if not self.holds_any_tree:
            keep_whole_tensors(source)
        _fit_to_format(source, to, is_selection, adapter, dtype)
        lost = _check(source, salvage, progress)
        if to == "run":
            options = WriteOptions(
                Places(self.location),
                metrics=source.metrics,
                compress=self.compress,
                check_space=self.check_space,
                progress=progress,
            )
            result = write_run(source, private(options, audience))
            path, written, reused = result.path, result.bytes_written, result.bytes_reused
        else:
            folder, files = _files(source, self.location, to, adapter)
            written = publish(folder, files, self.force, progress, audience)
            path, reused = self.location.public, 0
        objects = _inert_objects(source.tree)
        left_out = tuple(dict.fromkeys((*source.left_out, *omitted)))
        return ConvertResult(path, source.kind, to, source.step, written, reused, objects, tuple(lost), left_out)


def _holds_a_run(folder: Location) -> bool:
    run = Run(folder)
    return bool(run.committed or run.without_manifest)


def _inert_objects(tree: Tree) -> tuple[str, ...]:
    """Each by its path and the name of its type."""
    objects = ((path, leaf) for path, leaf in leaves(tree) if type(leaf) is Tagged and leaf.kind == "object")
    return tuple(f"{dotted(path)}: {lookup(leaf.value, ('type_name',))}" for path, leaf in objects)


def _fit_to_format(source: Source, to: str, is_selection: bool, adapter: str | None, dtype: str | None) -> None:
    """Casts the weights, and takes out of the source what the format cannot hold."""
    if to == "hf":
        return as_pretrained(source, dtype)
    if dtype:
        source.tree = cast_weights(source.tree, dtype, source.roles, source.quantized)
    if to == "pt":
        refuse_lost_hyperparameters(source)
    elif to == "peft":
        keep_adapted_model(source)
        source.left_out += not_exported(source.tree, source.details(()), adapter)
    elif to in ("safetensors", "state-dict"):
        find_weights = named_weights if to == "safetensors" else state_dict_of
        path, source.tree, left_out = find_weights(source, is_selection)
        source.roles = {(): source.roles[path]} if path in source.roles else {}
        source.left_out += left_out


def _check(source: Source, salvage: bool, progress: ProgressCallback | None) -> list[str]:
    """Damaged data must never get a fresh digest. Returns the names of what a salvage had to drop."""
    tensors = list(tensors_in(source.tree))
    for _, tensor in tensors:
        if type(tensor) is Withheld:
            raise tensor.refusal()
    damage = damage_in(tensors, progress)
    lost = list(dict.fromkeys(path for paths in damage.values() for path in paths))
    if not damage and not source.problem:
        return []
    problem = source.problem or next(iter(damage))
    if lost and len(lost) >= len(dict(tensors)):
        raise DamagedError(f"{problem} No tensor in it is whole.")
    if not salvage:
        cost = f" It costs {some_of(map(dotted, lost), 5)}." if lost else ""
        raise DamagedError(f"{problem}{cost} Pass --salvage to recover every whole tensor.")
    source.tree, source.partial = without(source.tree, lost), SALVAGED
    log.warning("%s Salvaged all but %d of its %d tensors.", problem, len(lost), len(tensors))
    return list(map(dotted, lost))


def _with_extras(files: Files, source: Source) -> Files:
    if extras := {name: file for name, file in extras_among(source.small_files).items() if name not in files}:
        source.check_small_files()
    return {**{name: copied_file(file) for name, file in extras.items()}, **files}


def _files(source: Source, destination: Location, to: str, adapter: str | None) -> tuple[Location, Files]:
    if to == "hf":
        require_whole(source)  # a salvage may have lost some since
        return destination, _with_extras(model_files(source.tree, source.details(())), source)
    if to == "peft":
        return destination, _with_extras(adapter_files(source.tree, source.details(()), adapter), source)
    if to == "trainer":
        return destination, trainer_files(source)
    if to == "dcp":
        from shardckpt.conversion.writers.dcp import dcp_files  # imports torch.distributed.checkpoint, which is slow

        return destination, dcp_files(source)
    if to == "safetensors":
        return destination.parent, {destination.name: safetensors_file(source.tree, source.details(()).get(METADATA))}
    size = sum(tensor.nbytes for tensor in distinct_tensors(source.tree))
    return destination.parent, {destination.name: Output(size, partial(write_pt, source))}
