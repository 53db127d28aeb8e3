"""Opens whatever a path holds, judged by its content."""

from dataclasses import replace
from functools import partial

from shardckpt.api.session import current_session
from shardckpt.conversion import peft_adapter
from shardckpt.conversion.readers import accelerate, companions, dcp, huggingface, peft, rank_files, zero
from shardckpt.conversion.readers.checkpoint import read_checkpoint
from shardckpt.conversion.readers.damage import damage_in
from shardckpt.conversion.readers.placeholders import refuse_placeholders
from shardckpt.conversion.readers.single_file import read_file
from shardckpt.conversion.regions import Region
from shardckpt.conversion.small_files import named_file, read_small
from shardckpt.conversion.source import Source, WantedCopies, step_in
from shardckpt.errors import DamagedError, NotFoundError
from shardckpt.format.trees import lookup, tensors_in
from shardckpt.host.interpreter import unhindered
from shardckpt.run import beside
from shardckpt.run.divergence import turned_in
from shardckpt.run.folders import Committed
from shardckpt.run.selectors import Selector, one_checkpoint
from shardckpt.run.trainer.output import means_its_model, run_at
from shardckpt.run.trainer.stock import STATE_FILE, Stock
from shardckpt.storage.location import Location
from shardckpt.text import log, some_of


@unhindered()
def open_source(
    location: Location,
    step: Selector = None,
    picked: list[Committed] | None = None,
    copies: WantedCopies = WantedCopies(),
) -> Source:
    """`step` chooses among a run's checkpoints, and the chosen one is added to `picked`."""
    entry = location.stat()
    if entry is None:
        raise NotFoundError(f"{location} does not exist. Check the path.")
    if not entry.is_folder and huggingface.is_a_variant(location.name) and location.name.endswith(".json"):
        return _read_folder(location.parent, sorted(location.parent.names()), location.name)
    if not entry.is_folder:
        return _read_lone_file(location)
    run = run_at(location)
    if not run.folders or means_its_model(run, step):
        return _read_folder(location, sorted(run.names))
    folder = one_checkpoint(run, step)
    if picked is not None:
        picked.append(folder)
    if isinstance(folder, Stock):
        return replace(open_source(folder.location), step=folder.step)
    if folder.summary.nan:
        log.warning("%s was saved with NaN or Inf in %s.", folder.location, turned_in(folder))
    source = read_checkpoint(folder.open(current_session().workspace), copies)
    # The checkpoint has the originals of the Trainer's state and of the exported weights.
    repeated = {STATE_FILE, *beside.export_of(folder)}
    source.small_files = {name: file for name, file in beside.files_of(folder).items() if name not in repeated}
    source.metrics = folder.metrics
    source.check_small_files = partial(beside.require_intact, folder, with_export=False)
    return source


def open_intact(
    location: Location, picked: list[Committed], copies: WantedCopies = WantedCopies(), step: Selector = None
) -> Source:
    """A run's shards are checked as they are read, and a foreign file is checked here."""
    source = open_source(location, step, picked, copies)
    if problem := source.problem or next(iter(damage_in(list(tensors_in(source.tree)))), None):
        raise DamagedError(f"{problem} `shardckpt convert --salvage` recovers every whole tensor.")
    return source


def _read_lone_file(file: Location) -> Source:
    source = read_file(Region.whole(file))
    refuse_placeholders(source.tree, file)
    rank_files.warn_of_parts(source.tree, file)
    for writer, key in (("ds_version", "global_steps"), ("pytorch-lightning_version", "global_step")):
        if isinstance(lookup(source.tree, (writer,)), str):
            source.step = step_in(source.tree, key)
    return source


def _read_folder(folder: Location, names: list[str], weights: str | None = None) -> Source:
    tags = [name for name in names if name.startswith("global_step")]
    weights = weights or huggingface.weights_among(folder, names)
    if _follows_latest(names, tags, weights):
        source = zero.read_zero(_latest_tag(folder))
    elif zero.is_tag_folder(names):
        return companions.list_unread(zero.read_zero(folder), folder, names)
    elif len(tags) == 1:
        source = zero.read_zero(folder / tags[0])
    elif dcp.METADATA in names:
        return companions.add_dcp_files(dcp.read_dcp(folder), folder, names)
    elif weights:
        source = huggingface.read_model(folder, weights)
    elif adapters := peft.adapter_folders(folder):
        source = peft.read_adapters(adapters)
    elif any(map(rank_files.MODEL_FILE.fullmatch, names)):
        return rank_files.read_rank_files(folder, names)
    elif accelerate.is_saved_state(names):
        source = accelerate.read_models_of_hooks(folder, names)
    else:
        raise _no_checkpoint(folder, names)
    if accelerate.is_saved_state(names):
        accelerate.add_saved_state(source, folder, names)
    companions.add_trainer_files(source, folder, names)
    return source


def _follows_latest(names: list[str], tags: list[str], weights: str | None) -> bool:
    """People often delete the large DeepSpeed files from a Trainer folder, and leave `latest` behind."""
    has_an_export = weights or peft_adapter.CONFIG in names
    return "latest" in names and bool(tags or not has_an_export)


def _latest_tag(folder: Location) -> Location:
    latest = folder / "latest"
    tag = named_file(folder, read_small(latest).decode("utf-8-sig", "replace").strip(), latest)
    if not tag.stat():
        raise DamagedError(f"{latest} names {tag.name}, which is missing. Pass one tag's folder.")
    return tag


def _no_checkpoint(folder: Location, names: list[str]) -> DamagedError | NotFoundError:
    if any(name.endswith(".distcp") for name in names):
        return DamagedError(f"{folder / dcp.METADATA} is missing: the save that made this folder never finished.")
    holds = f"It holds {some_of(sorted(names), 5)}: pass the checkpoint among these." if names else "It is empty."
    return NotFoundError(f"{folder} is no run, and no DeepSpeed, DCP, verl, Hugging Face or PEFT folder. {holds}")
