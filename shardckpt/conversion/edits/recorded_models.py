"""Which transformers or PEFT model a source records, and where among its names that model is."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shardckpt.conversion.edits.weights import model_path
from shardckpt.conversion.source import CONFIG_IS_GIVEN, Source
from shardckpt.errors import UsageError
from shardckpt.format.trees import tensors_in
from shardckpt.format.values import Tree
from shardckpt.frameworks.huggingface.details import INNER_MODELS
from shardckpt.text import dotted, some_of


class Recorded(NamedTuple):
    """`prefix` starts the dotted paths of the model's tensors. It is None where the details are of other tensors."""

    prefix: str | None
    details: dict[str, Any]


def recorded_models(source: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    for path, role in source.roles.items():
        prefix, inner = dotted((*path, "")), role.details.get(INNER_MODELS)
        yield prefix, role.details
        if isinstance(inner, dict):
            yield from ((f"{prefix}{at}", details) for at, details in inner.items() if isinstance(details, dict))


def recorded_model(source: Source, detail: str) -> Recorded | None:
    """Of the models that have this detail, the one that is meant."""
    models = {prefix: details for prefix, details in recorded_models(source) if detail in details}
    for details in models.values():
        if detail == "config" and details.get(CONFIG_IS_GIVEN):
            return Recorded(None, details)
    choices = _likeliest(models, source.tree)
    if len(choices) > 1:
        raise several_models(choices)
    if choices:
        return Recorded(choices[0], models[choices[0]])
    others = list(models.values())
    return Recorded(None, others[0]) if others and all(x[detail] == others[0][detail] for x in others) else None


def _likeliest(prefixes: Iterable[str], tree: Tree) -> list[str]:
    """Of those with tensors in the tree: the usual place of a model, or else those inside it, or else all."""
    names = [dotted(path) for path, _ in tensors_in(tree)]
    present = [prefix for prefix in prefixes if any(name.startswith(prefix) for name in names)]
    usual = dotted((*model_path(tree), ""))
    if usual in present:
        return [usual]
    return [prefix for prefix in present if prefix.startswith(usual)] or present


def several_models(prefixes: list[str]) -> UsageError:
    return UsageError(
        f"The source holds several models: {some_of(p.rstrip('.') for p in prefixes)}. Pick one with --only."
    )
