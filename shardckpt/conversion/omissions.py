"""What a format has no place for, beside the parts of the tree that it leaves out."""

from shardckpt.conversion.edits.recorded_models import recorded_models
from shardckpt.conversion.extras import extras_among
from shardckpt.conversion.source import METADATA, Source
from shardckpt.run.trainer.stock import holds_a_model

_DETAILS = {
    "config": "the model's config",
    "generation_config": "the generation config",
    "adapters": "the adapter's config",
    METADATA: "the safetensors header's metadata",
}
_KEPT_DETAILS = {
    "run": _DETAILS.keys(),
    "hf": ("config", "generation_config", METADATA),
    "peft": ("adapters", METADATA),
    "safetensors": (METADATA,),
    "trainer": _DETAILS.keys(),
}
_REWRITTEN_FILES = {
    "run": ("config.json", "generation_config.json", "adapter_config.json"),
    "hf": ("config.json", "generation_config.json"),
    "peft": ("adapter_config.json",),
}


def omissions(source: Source, to: str) -> list[str]:
    """A file of weights is never resumed from, so what only a resume needs is listed for whole trees alone."""
    found = _lost_details(source, to) + _lost_files(source, to) + source.other_ranks_copies()
    if to in ("run", "pt", "dcp"):
        found += source.own_to_ranks
    if to in ("pt", "dcp") and source.generators is not None:
        found.append("the random generators")
    if to != "run" and source.metrics:
        found.append("the metrics")
    if to != "run" and source.base_digests:
        found.append("the base model's digests")
    return found


def _lost_details(source: Source, to: str) -> list[str]:
    recorded = {key for _, details in recorded_models(source) for key in details}
    return [text for key, text in _DETAILS.items() if key in recorded and key not in _KEPT_DETAILS.get(to, ())]


def _lost_files(source: Source, to: str) -> list[str]:
    if to == "trainer":  # which copies them all
        return []
    rewritten = _REWRITTEN_FILES.get(to, ())
    carried = extras_among(source.small_files) if to in ("hf", "peft") else ()
    unwritten = (name for name in source.small_files if name.rpartition("/")[2] not in rewritten)
    return [name for name in unwritten if name not in carried and not holds_a_model([name])]
