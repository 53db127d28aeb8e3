"""verify, for runs and for every source that convert takes."""

from shardckpt.api.session import session_after_saves_to
from shardckpt.arguments import checking
from shardckpt.errors import DamagedError, NotFoundError, UnsupportedError
from shardckpt.format.trees import tensors_in
from shardckpt.host.workers import ProgressCallback
from shardckpt.run.selectors import selector
from shardckpt.run.trainer.output import means_its_model, run_at
from shardckpt.run.verify import Finding, VerifyResult, verify_run
from shardckpt.storage.explain import explaining
from shardckpt.storage.location import Location, PathLike, StorageOptions, locate
from shardckpt.text import dotted


def is_run(location: Location) -> bool:
    entry = location.stat()
    return bool(entry and entry.is_folder and run_at(location).folders)


@checking
def verify(
    dir: PathLike,
    *,
    step: int | str | None = None,
    progress: ProgressCallback | None = None,
    storage_options: StorageOptions = None,
) -> VerifyResult:
    """Checks every checkpoint of a run, one checkpoint, or a foreign file or folder. Damage is returned, not raised."""
    location = locate(dir)
    workspace = session_after_saves_to(location).workspace
    with explaining(f"verify {location}"):
        if not is_run(location):
            return _verify_foreign(location, progress)
        result = verify_run(location, selector(step), workspace, progress, check_stock)
        if step is not None or not means_its_model(run_at(location), None):
            return result
        model = _verify_foreign(location, progress)
        return VerifyResult(
            result.checked + model.checked, result.findings + model.findings, result.checksums and model.checksums
        )


def check_stock(folder: Location, progress: ProgressCallback | None = None) -> dict[str, tuple[str, ...]]:
    """The problems of a stock Trainer's checkpoint, each with the tensors that it costs."""
    try:
        return {finding.problem: finding.tensors for finding in _verify_foreign(folder, progress).findings}
    except (NotFoundError, UnsupportedError):
        return {}  # a layout that only the stock Trainer reads


def _verify_foreign(location: Location, progress: ProgressCallback | None) -> VerifyResult:
    # These import torch.
    from shardckpt.conversion.readers.damage import damage_in, has_checksums, refusals_of_safetensors
    from shardckpt.conversion.readers.detect import open_source

    checked = (location.public,)
    try:
        source = open_source(location)
    except DamagedError as error:
        return VerifyResult(checked, (Finding(location.public, str(error)),), False)
    tensors = list(tensors_in(source.tree))
    damage = damage_in(tensors, progress)
    if source.problem:
        damage.setdefault(source.problem, [])
    damage = damage or {refusal: [] for refusal in refusals_of_safetensors(tensors)}
    findings = (Finding(location.public, problem, tuple(map(dotted, lost))) for problem, lost in damage.items())
    return VerifyResult(checked, tuple(findings), has_checksums(tensors) if tensors else source.kind == "torch file")
