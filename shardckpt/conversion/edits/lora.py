"""--merge-lora: leaves in a source only its model, with the adapters that were active folded in."""

import json
from types import SimpleNamespace
from typing import Any

from shardckpt.checkpoint.selection import Keys, select
from shardckpt.conversion.edits.casting import cast_weights
from shardckpt.conversion.edits.lora_base import Base
from shardckpt.conversion.edits.lora_merge import adapted_names, merge_into, plain_name, require_mergeable
from shardckpt.conversion.edits.recorded_models import recorded_model, recorded_models
from shardckpt.conversion.edits.weights import model_path, named_weights
from shardckpt.conversion.extras import extras_among, is_of_a_tokenizer
from shardckpt.conversion.peft_adapter import PREFIX, adapter_part, adapters_of
from shardckpt.conversion.source import CONFIG_IS_GIVEN, Source, beside, json_object
from shardckpt.errors import NotFoundError, UnsupportedError, UsageError
from shardckpt.format.manifest import MODULE, SALVAGED, TRAINABLE_ONLY, Role
from shardckpt.format.trees import leaves, lookup, tensors_in
from shardckpt.format.values import TensorLeaf
from shardckpt.frameworks.huggingface.details import CODE
from shardckpt.frameworks.huggingface.weights import AS_IN_FILES
from shardckpt.shards.joint import Weights
from shardckpt.state.pytorch import WRAPPER_NAMES
from shardckpt.state.quantized import quantized_names
from shardckpt.state.target import MODEL
from shardckpt.storage.location import Location
from shardckpt.text import dotted, log, some_of

_QUANTIZED_BASE = "The base model is quantized. Pass the unquantized model with --base."
_DETAILS_OF_THE_MODEL = ("config", "generation_config", "conversions", CODE, CONFIG_IS_GIVEN, AS_IN_FILES)


def picks_an_adapted_model(source: Source, keys: Keys) -> bool:
    """Whether the keys take a whole PEFT model. Otherwise they name parts of the merged one."""
    try:
        picked = {dotted(at) for at, _ in tensors_in(select(source.tree, keys, source.kind))}
    except NotFoundError:
        return False
    roots = {name.partition(PREFIX)[0] for name in picked if PREFIX in name}
    roots |= {prefix for prefix, details in recorded_models(source) if "adapters" in details}
    names = [dotted(at) for at, _ in tensors_in(source.tree)]
    models = ([name for name in names if name.startswith(root)] for root in roots)
    return any(model and picked.issuperset(model) for model in models)


def keep_adapted_model(source: Source) -> None:
    """Leaves in the source only the PEFT model, wherever it is. Its tree is then the weights by name."""
    recorded = recorded_model(source, "adapters")
    details = recorded.details if recorded else {}
    scope = recorded.prefix if recorded and recorded.prefix is not None else dotted((*model_path(source.tree), ""))
    paths = {dotted(at): at for at, leaf in leaves(source.tree) if isinstance(leaf, TensorLeaf)}
    roots = {name.partition(PREFIX)[0] for name in paths if name.startswith(scope) and PREFIX in name}
    prefix = roots.pop() if len(roots) == 1 else scope

    def inner(name: str) -> str:
        parts = name.removeprefix(prefix).split(".")
        return ".".join(part for part in parts if part == "module" or part not in WRAPPER_NAMES)

    kept = {inner(name): at for name, at in paths.items() if name.startswith(prefix)}
    source.left_out += beside(source.tree, kept.values()) + source.other_ranks_copies()
    digests = source.base_digests.items()
    source.base_digests = {(inner(dotted(at)),): saved for at, saved in digests if dotted(at).startswith(prefix)}
    source.tree = {name: lookup(source.tree, at) for name, at in kept.items()}
    source.roles = {(): Role(MODULE, details)}


def merge_adapters(source: Source, adapter: str | None, base_source: Source | None, dtype: str | None) -> None:
    """`dtype` is the one that the result will be cast to."""
    if base_source is None and source.partial == TRAINABLE_ONLY:
        raise UsageError(
            "The source holds the adapter without its base model. Pass its folder or Hub name with --base."
        )
    keep_adapted_model(source)
    details = source.details(())
    weights = _widened(source.tree, dtype)
    adapters = _chosen(details, adapter, source.partial)
    for config in adapters.values():
        require_mergeable(config, base_source is not None)
    own = _without_adapters(weights)
    kept = _of_the_model(details)
    base = None
    if base_source is not None:
        base = _base(source, base_source, own, kept, adapters)
        own = {**_widened(base.weights, dtype), **own}
        kept = base.details
        source.small_files = _with_the_files_of(base_source, source.small_files)
    elif quantized_names(own):
        raise UnsupportedError(_QUANTIZED_BASE)
    are_ties_known = base is None or base.blueprint is not None
    kept["untied"] = merge_into(own, weights, adapters, details, None if are_ties_known else kept)
    if base and "config" in kept and "config" not in details:
        kept["config"], kept[CONFIG_IS_GIVEN] = base.config_for(own), True
    source.left_out += [f"the adapter {name}" for name in details["adapters"] if name not in adapters]
    _keep_only(source, own, kept)


def _widened(weights: Weights, dtype: str | None) -> Weights:
    """Narrow dtypes are left to the cast that follows, so that the sum is rounded once."""
    return cast_weights(weights, dtype) if dtype in ("float32", "float64") else weights


def _without_adapters(weights: Weights) -> Weights:
    """Under the names that they have in the merged model."""
    return {plain_name(key): leaf for key, leaf in weights.items() if not adapter_part(key)}


def _of_the_model(details: dict[str, Any]) -> dict[str, Any]:
    return {key: details[key] for key in _DETAILS_OF_THE_MODEL if key in details}


def _keep_only(source: Source, model: Weights, details: dict[str, Any]) -> None:
    """The merged model is whole, unless it was salvaged, and no training resumes from it."""
    source.tree = {MODEL: model}
    source.roles = {(MODEL,): Role(MODULE, details)}
    if source.partial != SALVAGED:
        source.partial = None
    source.base_digests = {}
    source.generators = None
    source.own_to_ranks = []


def _with_the_files_of(base: Source, own: dict[str, Location]) -> dict[str, Location]:
    """The adapter's tokenizer may have more tokens, so the two are never mixed."""
    theirs = extras_among(base.small_files)
    base.check_small_files()
    has_a_tokenizer = any(map(is_of_a_tokenizer, own))
    return {name: file for name, file in theirs.items() if not (has_a_tokenizer and is_of_a_tokenizer(name))} | own


def _chosen(details: dict[str, Any], wanted: str | None, partial: str | None) -> dict[str, dict[str, Any]]:
    adapters = adapters_of(details, wanted)
    if wanted is None and (active := [name for name in details.get("active", ()) if name in adapters]):
        adapters = {name: adapters[name] for name in active}
    elif len(adapters) > 1:
        raise UsageError(
            f"The source has the adapters {some_of(adapters)}, and does not record which was active. Choose one with "
            "--adapter."
        )
    if irregular := adapters.keys() & set(details.get("irregular", ())):
        raise UnsupportedError(
            f"The adapter {some_of(irregular)} was rescaled, or was merged or active in only some layers. Load the "
            "model, and call PEFT's merge_and_unload."
        )
    if details.get("merged") and partial == TRAINABLE_ONLY:
        raise UnsupportedError(
            "The adapter was saved while merge_adapter() had changed its base, so that base cannot be recognised. "
            "Use --to peft, and merge that folder."
        )
    return adapters


def _base(source: Source, base: Source, own: Weights, kept: dict[str, Any], adapters: dict[str, Any]) -> Base:
    """It also takes the parts of quantized layers out of `own`, and their config out of `kept`."""
    path, weights, _ = named_weights(base, picked=False)
    if quantized_names(weights):
        raise UnsupportedError(_QUANTIZED_BASE)
    recorded = {str(at[-1]): saved for at, saved in source.base_digests.items()}
    # What `modules_to_save` replaces does not reach the merged model.
    digests = {plain_name(name): saved for name, saved in recorded.items() if ".original_module." not in name}
    # A digest has the dtype of its tensor, which is all that is asked of it here.
    omitted = {name: SimpleNamespace(dtype=str(lookup(saved, ("dtype",)))) for name, saved in digests.items()}
    if quantized := quantized_names(omitted | own):
        log.warning("The adapter was trained on quantized weights, which cannot be compared with those of the base.")
        source.left_out.append("the quantized weights")
        for name in quantized:
            own.pop(name, None)
            digests.pop(name, None)
        if "config" in kept:
            config = json_object(kept["config"], "The recorded config")
            kept["config"] = json.dumps({key: x for key, x in config.items() if key != "quantization_config"})
    theirs = {key: value for key, value in base.details(path).items() if key in _DETAILS_OF_THE_MODEL}
    wanted = adapted_names(source.tree, adapters) | digests.keys()
    result = Base(weights, theirs | kept, wanted, next(iter(adapters.values())).get("task_type"))
    result.check(digests)
    source.left_out += [f"{name} of the base" for name in (*base.left_out, *result.left_out)]
    return result
