"""The model that an adapter is merged into, where the source does not hold it: its names, digests and config."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

from shardckpt.conversion.edits import model_config
from shardckpt.conversion.edits.model_search import named_class, other_blueprints
from shardckpt.conversion.source import json_object
from shardckpt.errors import MismatchError
from shardckpt.format.boxes import cut, whole
from shardckpt.format.envelope import parsing
from shardckpt.format.trees import lookup
from shardckpt.format.values import TensorLeaf
from shardckpt.frameworks.huggingface.pretrained import Blueprint, NoAnswer, classes_for
from shardckpt.frameworks.huggingface.weights import AS_IN_FILES, fitted
from shardckpt.host.tensors import Form, Held
from shardckpt.shards.joint import Weights
from shardckpt.shards.lazy import read_box
from shardckpt.state.tensors.sums import combined, part_sums
from shardckpt.text import log, some_of

# PEFT's tasks that put a new head on the base, with how the names of such classes end.
_NEW_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


class Base:
    """Its weights by the names that they had in the model that was trained. `details` become the merged model's."""

    def __init__(self, weights: Weights, details: dict[str, Any], wanted: set[str], task: object) -> None:
        self.weights, self.details = weights, details
        self.left_out: list[str] = []
        self.blueprint: Blueprint | None = None
        if "config" not in details:
            return
        self._config = json_object(details["config"], "The base model's config")
        try:
            if blueprint := next((x for x in self._blueprints(task) if self._has(x, wanted)), None):
                self._take_names_of(blueprint, wanted)
        except NoAnswer as why:
            log.info("The base model's names are taken as they are: %s.", why)

    def _blueprints(self, task: object) -> Iterator[Blueprint]:
        config, tensors, ending = self._config, len(self.weights), _NEW_HEADS.get(str(task))
        headed = [name for name in classes_for(config) if ending and name.endswith(ending)]
        named = [Blueprint(name, config, tensors) for name in filter(None, [named_class(config)])]
        return chain(
            (Blueprint(name, config, tensors) for name in headed[:1]), named, other_blueprints(config, tensors)
        )

    def _has(self, blueprint: Blueprint, wanted: set[str]) -> bool:
        """An adapter from another version of transformers may have the names that the files have."""
        known = len(wanted & blueprint.shapes.keys())
        return known >= len(wanted & self.weights.keys()) and 2 * known > len(wanted)

    def _take_names_of(self, blueprint: Blueprint, wanted: set[str]) -> None:
        fit = fitted(blueprint, self.weights, bool(self.details.pop(AS_IN_FILES, False)))
        self.left_out = [name for name in fit.extra if name not in wanted]
        self.weights = {name: leaf for name, leaf in fit.weights.items() if name not in self.left_out}
        for names in blueprint.ties:
            if present := [self.weights[name] for name in names if name in self.weights]:
                self.weights.update((name, present[0]) for name in names if name not in self.weights)
        self.blueprint = blueprint
        self.details.setdefault("conversions", fit.conversions)

    def config_for(self, merged: Weights) -> str:
        """The base's config, with the head and the vocabulary that the adapter brings."""
        config, blueprint = self._config, self.blueprint
        if blueprint is None:
            return json.dumps(config)
        if named_class(config) != blueprint.name:
            config["architectures"] = [blueprint.name]
            self.details.pop("generation_config", None)
        changed = {
            name: leaf.shape[0] for name, leaf in merged.items() if blueprint.shapes.get(name, leaf.shape) != leaf.shape
        }
        if blueprint.embedding in changed:
            rows = blueprint.shapes[blueprint.embedding][0]
            for part in model_config.with_parts(config):
                if part.get("vocab_size") == rows:
                    part["vocab_size"] = changed[blueprint.embedding]
        labels = {rows for name, rows in changed.items() if rows != changed.get(blueprint.embedding or "")}
        if len(labels) == 1 and blueprint.name.endswith(tuple(_NEW_HEADS.values())):
            config["id2label"] = {str(at): f"LABEL_{at}" for at in range(labels.pop())}
            config["label2id"] = {label: int(at) for at, label in config["id2label"].items()}
            config.pop("num_labels", None)
        return json.dumps(config)

    def check(self, digests: dict[str, Any]) -> None:
        """Compares it with the digests that trainable_only recorded, in the dtype that it was trained in."""
        present = {lookup(saved, ("digest",)) for name, saved in digests.items() if name in self.weights}
        wrong = []
        for name, saved in digests.items():
            tensor = self.weights.get(name)
            with parsing(f"The digest of {name}"):
                if tensor is None:
                    fits = saved["digest"] in present  # tied, and stored under its other name
                else:
                    fits = tensor.shape == saved["shape"] and _digest(tensor, saved["dtype"]) == saved["digest"]
            if not fits:
                wrong.append(name)
        if wrong:
            raise MismatchError(f"Wrong base model: {some_of(wrong, 3)} are not what the adapter was trained on.")


def _digest(tensor: TensorLeaf, dtype: str) -> int:
    sums = []
    for box in cut(whole(tensor.shape), 4 << 20):
        part = Held(Form(dtype, tensor.shape, (box,), is_split=True), (read_box(tensor, box, dtype),))
        sums += part_sums(part)
    return combined(sums)
