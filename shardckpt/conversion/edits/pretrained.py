"""Leaves in a source only its model, with the names, forms and dtypes that save_pretrained would write."""

import json

from shardckpt.conversion.edits import model_config
from shardckpt.conversion.edits.casting import cast_weights
from shardckpt.conversion.edits.model_checks import check_fit, untied, with_ties
from shardckpt.conversion.edits.model_search import Found, Inventory, Search, named_class
from shardckpt.conversion.edits.recorded_models import recorded_model, recorded_models
from shardckpt.conversion.edits.weights import no_plain_tensors
from shardckpt.conversion.peft_adapter import PREFIX
from shardckpt.conversion.source import Source, beside, json_object
from shardckpt.errors import MismatchError, UnsupportedError, UsageError
from shardckpt.format.manifest import MODULE, Role
from shardckpt.format.trees import leaves, tensors_in
from shardckpt.format.values import Tagged
from shardckpt.frameworks.huggingface.details import recorded_code
from shardckpt.frameworks.huggingface.pretrained import Blueprint, NoAnswer
from shardckpt.frameworks.huggingface.weights import AS_IN_FILES
from shardckpt.shards.joint import Joint, Weights
from shardckpt.state.quantized import quantized_names
from shardckpt.state.saved_trees import kind_of
from shardckpt.text import dotted, log, shown


def as_pretrained(source: Source, dtype: str | None) -> None:
    """Afterwards its tree is the weights by name, and the details at its root have the config to write."""
    require_whole(source)
    _Export(source, dtype).run()


def require_whole(source: Source) -> None:
    if source.partial:
        raise UsageError(
            f"The source is only part of a model ({source.partial}). Use --to peft, --merge-lora or a .pt."
        )


class _Export:
    def __init__(self, source: Source, dtype: str | None) -> None:
        self._source, self._dtype = source, dtype
        self._inventory = Inventory(source.tree)
        if not self._inventory.paths:
            raise no_plain_tensors(source.tree)
        recorded = recorded_model(source, "config")
        if recorded is None:
            raise UsageError("The source does not record the model's config. Pass its config.json with --config.")
        self._scope, self._details = recorded.prefix, dict(recorded.details)
        self._config = json_object(self._details["config"], "The recorded config")
        self._is_as_in_files = any(role.details.get(AS_IN_FILES) for role in source.roles.values())
        self._prefix = self._inventory.past_wrappers(self._scope or self._inventory.usual_prefix())
        self._strays: set[str] = set()

    def run(self) -> None:
        source, inventory = self._source, self._inventory
        if any(".lora_" in name or PREFIX in name for name in inventory.under(self._prefix)):
            raise UsageError(
                "The source is a PEFT model. Pass --merge-lora for merged weights, or --to peft for the adapter."
            )
        self._refuse_other_tensors()
        try:
            search = Search(inventory, self._scope, self._is_as_in_files)
            weights = self._checked(search.best(self._config, self._dtype))
        except NoAnswer as why:
            if not self._is_from_diffusers():
                log.warning("The weights' names were not checked, and are written as the source has them: %s.", why)
            weights = self._unchecked()
        kept = (inventory.paths[self._prefix + name] for name in inventory.under(self._prefix).keys() - self._strays)
        code = {*source.small_files, *recorded_code(self._details)}
        source.left_out += beside(source.tree, kept) + model_config.missing_code(self._config, code)
        source.tree = weights
        source.roles = {(): Role(MODULE, {**self._details, "config": json.dumps(self._config)})}

    def _is_from_diffusers(self) -> bool:
        """As its save_pretrained wrote them. It neither renames nor fuses weights."""
        return self._is_as_in_files and "_class_name" in self._config

    def _refuse_other_tensors(self) -> None:
        parents = {self._inventory.paths[self._prefix + name][:-1] for name in self._inventory.under(self._prefix)}
        for path, leaf in leaves(self._source.tree):
            is_weight = path[:-1] in parents and dotted(path).endswith(".weight")
            if is_weight and type(leaf) is Tagged and any(tensors_in(leaf)):
                raise UnsupportedError(
                    f"{shown(path)} is no plain tensor ({kind_of(leaf)}). Load the model, and call save_pretrained."
                )

    def _note_strays(self, unknown: list[str], known: set[str]) -> None:
        """Of the names that the model lacks, those that are state about a weight or lie in another container."""
        if self._scope is not None:
            return
        paths = {name: self._inventory.paths[self._prefix + name] for name in self._inventory.under(self._prefix)}
        parents = {paths[name][:-1] for name in paths.keys() - set(unknown)}
        for name in unknown:
            parts = name.split(".")
            inner = (".".join(parts[start:end]) for start in range(1, len(parts)) for end in (-1, None))
            if "state" in parts[:-1] or not known.isdisjoint(inner) or (parents and paths[name][:-1] not in parents):
                self._strays.add(name)

    def _unchecked(self) -> Weights:
        weights = self._inventory.under(self._prefix)
        self._note_strays(list(weights), set())
        weights = {name: leaf for name, leaf in weights.items() if name not in self._strays}
        weights = cast_weights(weights, self._dtype) if self._dtype else weights
        floats = [leaf for leaf in weights.values() if "float" in leaf.dtype]
        model_config.set_dtype(self._config, self._dtype, max(floats, key=lambda leaf: leaf.nbytes, default=None))
        head = weights.get("lm_head.weight")
        if head is not None and self._config.get("tie_word_embeddings", True):
            if sum(leaf is head for leaf in weights.values()) > 1:
                del weights["lm_head.weight"]
            elif self._details.get("untied"):
                model_config.untie(self._config)
        return weights

    def _checked(self, found: Found) -> Weights:
        fit, blueprint, config = found.fit, found.fit.blueprint, self._config
        try:
            check_fit(fit, config)
        except MismatchError:
            if "auto_map" in config:
                raise NoAnswer("the config names code of its own, which is never run here") from None
            raise
        weights = self._take(found)
        model_config.warn_of_extras(fit, weights, config)
        if named_class(config) != blueprint.name and "auto_map" not in config:
            model_config.set_class(config, blueprint.name)
        weights = self._cast(self._tied(weights, blueprint), blueprint)
        first = next((weights[name] for name in blueprint.parameters if name in weights), None)
        model_config.set_dtype(config, self._dtype, first)
        if config.get("quantization_config"):
            return self._quantized_files(weights, blueprint)
        return blueprint.to_files(weights, self._conversions(fit.conversions))

    def _take(self, found: Found) -> Weights:
        """Settles on that place as the model's, and returns its weights without the strays."""
        self._prefix = found.prefix
        fit = found.fit
        given = self._inventory.under(found.prefix)
        self._note_strays([name for name in fit.extra if name in given], set(fit.blueprint.shapes))
        self._strays |= given.keys() & fit.blueprint.unsaved
        for prefix, details in recorded_models(self._source):
            if prefix == found.prefix:
                self._details = {**details, **self._details}
        return {name: leaf for name, leaf in fit.weights.items() if name not in self._strays}

    def _tied(self, weights: Weights, blueprint: Blueprint) -> Weights:
        """Where weights that should be tied differ, a config that was not saved with them gives way."""
        weights, differing = with_ties(weights, blueprint)
        is_given = self._scope is None and self._config.get("tie_word_embeddings", True)
        if differing and (is_given or "untied" in self._details):  # which a merge sets
            return untied(weights, blueprint, self._config)
        return weights

    def _cast(self, weights: Weights, blueprint: Blueprint) -> Weights:
        return cast_weights(weights, blueprint.dtype_of) if self._dtype else weights

    def _quantized_files(self, weights: Weights, blueprint: Blueprint) -> Weights:
        """Only its quantizer knows how a quantized weight's scales are fused and split."""
        if self._is_as_in_files:
            return self._cast(self._inventory.under(self._prefix), blueprint)
        files = blueprint.to_files(weights, self._conversions(None))
        quantized = quantized_names(weights)
        if any(isinstance(leaf, Joint) and not quantized.isdisjoint(leaf.group) for leaf in files.values()):
            log.warning("The quantized weights stay fused, so only this version of transformers may load them.")
            return blueprint.to_files(weights, [])
        return files

    def _conversions(self, taken: list[str] | None) -> list[str] | None:
        if self._is_as_in_files:
            return taken
        recorded = self._details.get("conversions")
        return recorded if isinstance(recorded, list) else None
