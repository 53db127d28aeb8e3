"""What a save records of a transformers or PEFT model, so that it can be exported without the live objects."""

import json
import sys
from functools import lru_cache
from typing import Any

from torch import nn

from shardckpt.state.frameworks.pytorch import is_instance


def _transformer(module: nn.Module) -> Any:
    base: Any = module
    if is_instance(module, "peft.peft_model", "PeftModel"):
        base = base.get_base_model()
    return base if is_instance(base, "transformers.modeling_utils", "PreTrainedModel") else None


def adapter_configs(module: nn.Module) -> dict[str, Any]:
    adapters = getattr(module, "peft_config", None) if "peft" in sys.modules else None
    return adapters if isinstance(adapters, dict) else {}


def configs(module: nn.Module) -> dict[str, Any]:
    """Each config as the text of its JSON file."""
    details: dict[str, Any] = {}
    if (model := _transformer(module)) is not None:
        architecture = type(model).__name__.removeprefix("FSDP")
        details["config"] = json.dumps({**json.loads(model.config.to_json_string()), "architectures": [architecture]})
        if getattr(model, "generation_config", None) is not None:
            details["generation_config"] = model.generation_config.to_json_string()
    if adapters := adapter_configs(module):
        details["adapters"] = {name: json.dumps(config.to_dict(), default=_plain) for name, config in adapters.items()}
        details["resized"] = resized_embeddings(module)
    return details


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def resized_embeddings(module: nn.Module) -> list[str]:
    """The names of embeddings whose new rows the published base model cannot supply."""
    model = _transformer(module)
    source = getattr(getattr(model, "config", None), "name_or_path", "")
    if not source or _published_vocabulary(source) == getattr(model.config.get_text_config(), "vocab_size", None):
        return []
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    resized = {id(parameter) for layer in layers for parameter in layer.parameters()}
    return [name for name, parameter in module.named_parameters(remove_duplicate=False) if id(parameter) in resized]


@lru_cache(maxsize=16)
def _published_vocabulary(source: str) -> int | None:
    try:
        config = sys.modules["transformers"].AutoConfig.from_pretrained(
            source, local_files_only=True, trust_remote_code=False
        )
    except (OSError, ValueError):
        return -1  # unknown, so the embeddings are kept
    return getattr(config.get_text_config(), "vocab_size", None)
