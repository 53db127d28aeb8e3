"""Asks transformers 5 how it renames, fuses and splits weights between memory and files."""

import copy
import re
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from shardckpt.shards.joint import Weights, transformed

Tensors = dict[str, torch.Tensor]


def conversions_of(model: Any) -> list[str] | None:
    """Those that from_pretrained took for a live model, which are the ones that save_pretrained undoes."""
    taken = getattr(model, "_weight_conversions", None)
    return None if taken is None else list(map(_label, taken))


def _label(conversion: Any) -> str:
    scope = getattr(conversion, "scope_prefix", None) or ""
    return f"{scope}:{','.join(conversion.source_patterns)}>{','.join(conversion.target_patterns)}"


def _all_conversions(model: Any, add_legacy: bool = True) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model, add_legacy=add_legacy)


def pattern_for(modules: list[str]) -> re.Pattern[str]:
    from transformers.core_model_loading import build_glob_alternation

    return build_glob_alternation(modules)[0]


def from_files(model: Any, expected: Tensors, weights: Weights) -> tuple[Weights, list[str]]:
    conversions = _all_conversions(model)
    converted = transformed(weights, partial(_loaded, model, expected, conversions))
    if not all(hasattr(each, "was_used") for each in conversions):  # early releases do not keep track
        own = set(map(_label, _all_conversions(model, add_legacy=False)))
        return converted, [_label(each) for each in conversions if _label(each) in own or _matches_any(each, weights)]
    return converted, [_label(each) for each in conversions if each.was_used()]


def _matches_any(conversion: Any, weights: Weights) -> bool:
    return any(conversion.rename_source_key(name)[1] is not None for name in weights)


def _loaded(model: Any, expected: Tensors, conversions: list[Any], tensors: Tensors) -> Tensors:
    """The library has no call for this that does not also put every result into the model."""
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    renamings = [each for each in conversions if not isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    result: Tensors = {}
    pending: dict[str, tuple[Any, Tensors]] = {}  # by the new name, a converter and what it has been given
    for name in sorted(tensors, key=dot_natural_key):
        new, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, expected)
        if new not in expected or (pattern is None and new in result):
            result[name] = tensors[name]
        elif pattern is None:
            result[new] = tensors[name]
        else:
            if new not in pending:
                pending[new] = copy.deepcopy(by_pattern[pattern]), {}
            converter, sources = pending[new]
            converter.add_tensor(new, name, pattern, tensors[name])
            sources[name] = tensors[name]
    for new, (converter, sources) in pending.items():
        result.update(_converted(model, converter, new, sources))
    return result


def _converted(model: Any, converter: Any, new: str, sources: Tensors) -> Tensors:
    """What a converter makes of the tensors that it has been given."""
    try:
        made = converter.convert(new, model=model, config=model.config)
        made = made[0] if isinstance(made, tuple) else made  # 5.0 returns its errors too
    except (LookupError, RuntimeError, ValueError):
        if not next(iter(sources.values())).is_meta:
            raise
        return sources  # they do not fit together, so the model will lack them
    return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def to_files(model: Any, weights: Weights, conversions: list[str] | None) -> Weights:
    taken = [each for each in _all_conversions(model) if _label(each) in (conversions or ())]
    # Another version's conversions say nothing of this one's, so then the library chooses.
    is_known = conversions is not None and set(conversions) == set(map(_label, taken))
    model._weight_conversions = taken if is_known else None
    return as_saved(model, weights)


def as_saved(model: Any, weights: Weights) -> Weights:
    """It changes nothing and looks at no parameter, so the model may be a live one that is training meanwhile."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    tokens = {id(leaf): torch.empty(1, device="cpu") for leaf in weights.values()}
    kept = {
        name: tokens[id(leaf)] for name, leaf in weights.items() if name not in (model._keys_to_ignore_on_save or ())
    }
    with suppress(RuntimeError):  # raised last, for ties that the model does not declare; those are written as copies
        remove_tied_weights_from_state_dict(kept, model)
    return transformed({name: weights[name] for name in kept}, partial(revert_weight_conversion, model))
