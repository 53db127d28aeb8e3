"""The commands. Each is one call of the library."""

import gc
import logging
import sys
from contextlib import suppress
from json import loads
from typing import Annotated, Any

import typer

import shardckpt
from shardckpt.arguments import checked
from shardckpt.cli import display, reports
from shardckpt.cli.display import as_json, progress_bar, say
from shardckpt.errors import DamagedError, ShardckptError, StorageError, UsageError
from shardckpt.run.selectors import selector
from shardckpt.run.usage import usage_of
from shardckpt.storage.location import locate
from shardckpt.storage.urls import with_options
from shardckpt.text import log, printable

FOUND_DAMAGE, BAD_REQUEST, STORAGE_FAILED = 1, 2, 3

app = typer.Typer(
    help="Fast, verified, reshardable checkpoints for PyTorch.",
    epilog="Exit codes: 0 done; 1 damage or differences found; 2 bad request; 3 the storage failed; 130 interrupted.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_SELECTORS = "a step, min:METRIC, max:METRIC or a pin's label"
Step = Annotated[str | None, typer.Option(help=f"The checkpoint to take in place of the newest: {_SELECTORS}.")]
RunFolder = Annotated[str, typer.Argument(metavar="RUN", help="A run folder or URL.")]
AnySource = Annotated[str, typer.Argument(help="A run, one checkpoint, or a foreign file or folder.")]
Fallback = Annotated[str | None, typer.Option(help="The run's fallback folder.")]
Output = Annotated[str, typer.Argument(help="A run folder; or a .pt or .safetensors file, by its name.")]
Format = Annotated[str | None, typer.Option(help="run, pt, state-dict, safetensors, hf, peft, dcp or trainer.")]
Dtype = Annotated[str | None, typer.Option(help="Cast the weights, from the fp32 master where there is one.")]
Only = Annotated[list[str] | None, typer.Option(help="A dotted key to take, with wildcards. Can be repeated.")]
Config = Annotated[str | None, typer.Option(help="A config.json or adapter_config.json that the source lacks.")]
Compress = Annotated[bool, typer.Option("--compress", help="Compress the run's shards, losslessly.")]
Force = Annotated[bool, typer.Option("--force", help="Replace existing files, or add to an existing run.")]
NoCheckSpace = Annotated[bool, typer.Option("--no-check-space", help="Write even if the disk says that it is full.")]


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        return checked({"storage_options": loads(text)})["storage_options"]
    raise typer.BadParameter("It is no JSON object.")


StorageOptions = Annotated[
    Any,
    typer.Option(parser=_json_object, metavar="JSON", help="fsspec's options for the URLs, or such objects by URL."),
]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        say(f"shardckpt {version('shardckpt')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def ls(run: RunFolder, fallback: Fallback = None, storage_options: StorageOptions = None, json: Json = False) -> None:
    """List a run's checkpoints, the newest last."""
    found = shardckpt.checkpoints(run, fallback=fallback, storage_options=storage_options)
    if json:
        freed = usage_of(found).freed
        return as_json([{**vars(each), "frees": size} for each, size in zip(found, freed, strict=True)])
    reports.show_checkpoints(found, None if fallback else run)


@app.command()
def inspect(path: AnySource, step: Step = None, storage_options: StorageOptions = None, json: Json = False) -> None:
    """Show a checkpoint's tree, with shapes, dtypes and sizes."""
    from shardckpt.cli.inspect import describe, show

    (as_json if json else show)(describe(locate(with_options(path, storage_options)), selector(step)))


@app.command()
def verify(
    path: AnySource,
    step: Annotated[str | None, typer.Option(help=f"Only this one, not all: {_SELECTORS}.")] = None,
    storage_options: StorageOptions = None,
    json: Json = False,
) -> None:
    """Read every byte, and report everything that is wrong."""
    with progress_bar("Verifying") as progress:
        result = shardckpt.verify(path, step=step, progress=progress, storage_options=storage_options)
    if json:
        as_json({"ok": result.ok, **vars(result)})
    else:
        reports.show_findings(result)
    if not result.ok:
        raise typer.Exit(FOUND_DAMAGE)


@app.command()
def convert(
    src: AnySource,
    dst: Output,
    to: Format = None,
    step: Annotated[str | None, typer.Option(help=f"From a run: {_SELECTORS}. For a foreign source, its step.")] = None,
    rank: Annotated[int | None, typer.Option(help="Whose copy to take where the ranks that saved differ.")] = None,
    only: Only = None,
    dtype: Dtype = None,
    merge_lora: Annotated[bool, typer.Option("--merge-lora", help="Fold the LoRA adapter into the weights.")] = False,
    base: Annotated[str | None, typer.Option(help="The folder or Hub name of the base model to merge into.")] = None,
    adapter: Annotated[str | None, typer.Option(help="Which adapter to export or merge.")] = None,
    config: Config = None,
    salvage: Annotated[bool, typer.Option("--salvage", help="Recover the whole tensors of a damaged file.")] = False,
    compress: Compress = False,
    force: Force = False,
    no_check_space: NoCheckSpace = False,
    storage_options: StorageOptions = None,
    json: Json = False,
) -> None:
    """Convert between runs, torch files, DeepSpeed, DCP, safetensors, Hugging Face and PEFT."""
    with progress_bar("Converting") as progress:
        result = shardckpt.convert(
            src,
            dst,
            to=to,
            step=step,
            rank=rank,
            only=only or None,
            dtype=dtype,
            merge_lora=merge_lora,
            base=base,
            adapter=adapter,
            config=config,
            salvage=salvage,
            compress=compress,
            force=force,
            check_space=not no_check_space,
            progress=progress,
            storage_options=storage_options,
        )
    (as_json if json else reports.show_conversion)(result)


@app.command()
def average(
    sources: Annotated[list[str], typer.Argument(help="Two or more checkpoints, of any kind that convert reads.")],
    dst: Output,
    to: Format = None,
    dtype: Dtype = None,
    config: Config = None,
    compress: Compress = False,
    force: Force = False,
    no_check_space: NoCheckSpace = False,
    storage_options: StorageOptions = None,
    json: Json = False,
) -> None:
    """Write the mean of several checkpoints' weights."""
    with progress_bar("Averaging") as progress:
        result = shardckpt.average(
            sources,
            dst,
            to=to,
            dtype=dtype,
            config=config,
            compress=compress,
            force=force,
            check_space=not no_check_space,
            progress=progress,
            storage_options=storage_options,
        )
    (as_json if json else reports.show_conversion)(result)


@app.command()
def cp(
    src: Annotated[str, typer.Argument(help="A run or one checkpoint.")],
    dst: Annotated[str, typer.Argument(help="The run folder or URL to copy into.")],
    step: Step = None,
    whole_run: Annotated[bool, typer.Option("--all", help="Every checkpoint, with the links between them.")] = False,
    no_check_space: NoCheckSpace = False,
    storage_options: StorageOptions = None,
    json: Json = False,
) -> None:
    """Copy one checkpoint or all, verified. Repeat the command to finish a copy, or to bring it up to date."""
    from shardckpt.conversion.copy import copy_all

    if whole_run and step is not None:
        raise UsageError("Pass either --all or --step.")
    with progress_bar("Copying") as progress:
        options: dict[str, Any] = {
            "check_space": not no_check_space,
            "progress": progress,
            "storage_options": storage_options,
        }
        if whole_run:
            results, problems = copy_all(src, dst, **options)
        else:
            results, problems = [shardckpt.copy(src, dst, step=step, **options)], []
    if json:
        as_json({"copied": results, "problems": problems} if whole_run else results[0])
    else:
        reports.show_copies(results, problems)
    if problems:
        raise typer.Exit(FOUND_DAMAGE)


@app.command()
def diff(
    a: AnySource,
    b: Annotated[str | None, typer.Argument(help="The same run, if it is left out.")] = None,
    step: Annotated[
        list[str] | None, typer.Option(help=f"Once for both sides, or for each in turn: {_SELECTORS}.")
    ] = None,
    only: Only = None,
    storage_options: StorageOptions = None,
    json: Json = False,
) -> None:
    """Show which tensors and values differ between two checkpoints, and by how much."""
    steps: list[str | None] = [*(step or ())]
    if len(steps) > 2 or not (steps or b):
        raise UsageError("diff takes two paths or two steps: diff A B, or diff RUN --step 100 --step 200.")
    # One step of one run is compared with its newest.
    is_one_run = b is None or locate(a).physical == locate(b).physical
    first, second = (*steps, *(() if is_one_run else steps), None, None)[:2]
    with progress_bar("Comparing") as progress:
        differences = shardckpt.diff(
            a, b or a, step=(first, second), only=only or None, progress=progress, storage_options=storage_options
        )
    if json:
        as_json(differences)
    else:
        display.table([(each.key, each.description) for each in differences] or [("No differences.",)])
    if differences:
        raise typer.Exit(FOUND_DAMAGE)


@app.command()
def rm(
    run: RunFolder,
    step: Annotated[str, typer.Option(help=f"The checkpoint to delete: {_SELECTORS}.")],
    force: Annotated[bool, typer.Option("--force", help="Even if it is pinned, or the last intact one.")] = False,
    fallback: Fallback = None,
    storage_options: StorageOptions = None,
    json: Json = False,
) -> None:
    """Delete one checkpoint, after verifying that another is left."""
    from shardckpt.conversion.remove import remove

    path = remove(run, step=step, force=force, fallback=fallback, storage_options=storage_options)
    return as_json({"path": path}) if json else say(f"Deleted {path}.")


@app.command()
def prune(
    run: RunFolder,
    keep: Annotated[int | None, typer.Option(help="Keep this many of the newest.")] = None,
    keep_every: Annotated[int | None, typer.Option(help="Also keep steps that are a multiple of this.")] = None,
    keep_best: Annotated[
        list[str] | None,
        typer.Option(help="Also keep the best: min:loss, or max:accuracy=3 for three. Can be repeated."),
    ] = None,
    damaged: Annotated[bool, typer.Option("--damaged", help="Delete damaged checkpoints too.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be deleted.")] = False,
    fallback: Fallback = None,
    storage_options: StorageOptions = None,
    json: Json = False,
) -> None:
    """Delete debris and old checkpoints. The newest intact one and pinned ones always stay."""
    best = dict(map(_best_and_count, keep_best or ()))
    gone = shardckpt.prune(
        run,
        keep=keep,
        keep_every=keep_every,
        keep_best=best,
        damaged=damaged,
        dry_run=dry_run,
        fallback=fallback,
        storage_options=storage_options,
    )
    if json:
        return as_json({"dry_run": dry_run, "deleted": gone})
    for path_gone in gone:
        say(f"{'Would delete' if dry_run else 'Deleted'} {path_gone}")
    if not gone:
        say("Nothing to delete.")


@app.command()
def pin(
    run: RunFolder,
    step: Step = None,
    label: Annotated[str, typer.Option(help='Any label but "kept" moves here from where it was.')] = "kept",
    storage_options: StorageOptions = None,
    json: Json = False,
) -> None:
    """Exempt a checkpoint from pruning."""
    path = shardckpt.pin(run, step=step, label=label, storage_options=storage_options)
    return as_json({"path": path}) if json else say(f"Pinned {path}.")


@app.command()
def unpin(run: RunFolder, step: Step = None, storage_options: StorageOptions = None, json: Json = False) -> None:
    """Remove a checkpoint's pins."""
    path = shardckpt.unpin(run, step=step, storage_options=storage_options)
    return as_json({"path": path}) if json else say(f"Unpinned {path}.")


def _best_and_count(text: str) -> tuple[str, int]:
    best, _, count = text.rpartition("=")
    return (best, int(count)) if best and count.isdecimal() else (text, 1)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"warning: {printable(record.getMessage())}", file=sys.stderr)


def main() -> None:
    log.addHandler(_Warnings(logging.WARNING))
    gc.set_threshold(200_000)  # importing torch would otherwise spend most of a second on collections
    try:
        app(prog_name="shardckpt")
    except ShardckptError as error:
        print(f"error: {error}", file=sys.stderr)
        if "--json" in sys.argv:
            as_json({"error": type(error).__name__, "message": str(error)})
        codes = {DamagedError: FOUND_DAMAGE, StorageError: STORAGE_FAILED}
        sys.exit(next((code for kind, code in codes.items() if isinstance(error, kind)), BAD_REQUEST))
    finally:
        gc.freeze()  # and so would the exit
