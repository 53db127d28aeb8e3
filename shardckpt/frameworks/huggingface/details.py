"""What a save records of a transformers or PEFT model, so that it can be exported without the live objects."""

import json
import math
import re
import sys
import tempfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import nn

from shardckpt.frameworks.huggingface.pretrained_v5 import conversions_of
from shardckpt.state.framework import Layers
from shardckpt.state.pytorch import is_instance

INNER_MODELS = "models"  # the detail that has the details of each model inside a module, by its prefix
CODE = "code"  # the detail that has the text of a model's own Python files, by their names
_PEFT = ("peft.peft_model", "PeftModel")
_PRETRAINED = ("transformers.modeling_utils", "PreTrainedModel")


def _transformer(module: nn.Module) -> Any:
    base: Any = module
    if is_instance(module, *_PEFT):
        base = base.get_base_model()
    return base if is_instance(base, *_PRETRAINED) else None


def adapter_configs(module: nn.Module) -> dict[str, Any]:
    adapters = getattr(module, "peft_config", None) if "peft" in sys.modules else None
    return adapters if isinstance(adapters, dict) else {}


def outermost_models(parts: Layers) -> list[tuple[str, nn.Module]]:
    """The transformers and PEFT models among a module's parts, less those that are inside another."""
    kinds = tuple(filter(None, (getattr(sys.modules.get(module), name, None) for module, name in (_PEFT, _PRETRAINED))))
    found: list[tuple[str, nn.Module]] = []
    for prefix, part in parts if kinds else ():
        if isinstance(part, kinds) and not (found and prefix.startswith(found[-1][0])):
            found.append((prefix, part))
            if not prefix:
                break
    return found


def shipped_class_and_config(model: Any) -> tuple[str, dict[str, Any]]:
    """The nearest of its classes that is the library's own. FSDP2 and users derive theirs from it."""
    shipped = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))
    return shipped.__name__, json.loads(model.config.to_json_string())


def details_of(parts: Layers) -> dict[str, Any]:
    """Of the module itself, which is the first part, or else of each model inside it."""
    if details := configs(parts[0][1]):
        return details
    inner = {}
    for prefix, model in outermost_models(parts):
        with suppress(Exception):  # a config that is no JSON must not cost a checkpoint; an export then asks for it
            inner[prefix] = configs(model)
    return {INNER_MODELS: inner} if inner else {}


def configs(module: nn.Module) -> dict[str, Any]:
    """Each config as the text of its JSON file."""
    details: dict[str, Any] = {}
    if (model := _transformer(module)) is not None:
        architecture = type(model).__name__.removeprefix("FSDP")
        config = {**json.loads(model.config.to_json_string()), "architectures": [architecture]}
        for owner in filter(lambda each: getattr(each, "_auto_class", None), (model.config, model)):
            classes, files = _own_code(owner)
            config["auto_map"] = {**config.get("auto_map", {}), **classes}
            details[CODE] = {**details.get(CODE, {}), **files}
        details["config"] = json.dumps(config)
        if getattr(model, "generation_config", None) is not None:
            details["generation_config"] = model.generation_config.to_json_string()
        if (conversions := conversions_of(model)) is not None:
            details["conversions"] = conversions
    if adapters := adapter_configs(module):
        details["adapters"] = {name: json.dumps(config.to_dict(), default=_plain) for name, config in adapters.items()}
        details["resized"] = resized_embeddings(module)
        details.update(_adapters_in_use(module))
    return details


_CODE_BY_CLASS: dict[type, tuple[dict[str, Any], dict[str, str]]] = {}


def _own_code(owner: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The entry for `auto_map`, and the files that save_pretrained would copy. They are read once."""
    from transformers.dynamic_module_utils import custom_object_save

    # FSDP2 derives a class of its own from the model's.
    kind: Any = next(each for each in type(owner).__mro__ if not each.__module__.startswith("torch."))
    if kind not in _CODE_BY_CLASS:
        config: dict[str, Any] = {}
        with tempfile.TemporaryDirectory() as folder:
            with suppress(Exception):  # code that has no file must not cost a checkpoint
                custom_object_save(object.__new__(kind), folder, config)
            files = {file.name: file.read_text("utf-8", "replace") for file in sorted(Path(folder).glob("*.py"))}
        _CODE_BY_CLASS[kind] = config.get("auto_map", {}), files
    return _CODE_BY_CLASS[kind]


def recorded_code(details: dict[str, Any]) -> dict[str, str]:
    """From a file, so only plain names of modules count."""
    code = details[CODE].items() if isinstance(details.get(CODE), dict) else ()
    return {name: text for name, text in code if re.fullmatch(r"\w+\.py", str(name)) and isinstance(text, str)}


def _adapters_in_use(module: nn.Module) -> dict[str, Any]:
    """`irregular` names the adapters that differ from layer to layer, or from what their config says."""
    kind = getattr(sys.modules.get("peft.tuners.lora.layer"), "LoraLayer", ())
    layers: list[Any] = [layer for layer in module.modules() if isinstance(layer, kind)]
    active = list(dict.fromkeys(name for layer in layers for name in layer.active_adapters))
    merged = list(dict.fromkeys(name for layer in layers for name in layer.merged_adapters))
    irregular = {
        name
        for layer in layers
        for name, rank in layer.r.items()
        if (name in active, name in merged) != (name in layer.active_adapters, name in layer.merged_adapters)
        or (rank and layer.scaling.get(name) not in [layer.lora_alpha[name] / by for by in (rank, math.sqrt(rank))])
    }
    return {"active": active, "merged": merged, "irregular": sorted(irregular)} if layers else {}


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def resized_embeddings(module: nn.Module) -> list[str]:
    """The names of embeddings whose new rows the published base model cannot supply."""
    model = _transformer(module)
    source = getattr(getattr(model, "config", None), "name_or_path", "")
    if not source or _published_vocabulary(source) == getattr(model.config.get_text_config(), "vocab_size", None):
        return []
    return _embedding_names(module)


def replaced_heads(module: nn.Module) -> list[str]:
    """The names of what `modules_to_save` has made copies of. from_pretrained fills a new head at random each time."""
    originals = [name for name, _ in module.named_parameters(remove_duplicate=False) if ".original_module." in name]
    embeddings = _embedding_names(module) if originals else []
    return [name for name in originals if name not in embeddings]


def _embedding_names(module: nn.Module) -> list[str]:
    if (model := _transformer(module)) is None:
        return []
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    found = {id(parameter) for layer in layers for parameter in layer.parameters()}
    return [name for name, parameter in module.named_parameters(remove_duplicate=False) if id(parameter) in found]


@lru_cache(maxsize=16)
def _published_vocabulary(source: str) -> int | None:
    try:
        config = sys.modules["transformers"].AutoConfig.from_pretrained(
            source, local_files_only=True, trust_remote_code=False
        )
    except (OSError, ValueError):
        return -1  # unknown, so the embeddings are kept
    return getattr(config.get_text_config(), "vocab_size", None)
