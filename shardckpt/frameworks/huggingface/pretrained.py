"""A transformers model on the meta device, which knows its weights' names and forms in memory and in files."""

import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from shardckpt.frameworks.huggingface import build_limits, pretrained_v4, pretrained_v5
from shardckpt.frameworks.huggingface.details import shipped_class_and_config
from shardckpt.host.tensors import DTYPE_NAMES
from shardckpt.host.workers import run_shielded
from shardckpt.shards.joint import Weights
from shardckpt.text import printable

# Settings that make transformers fetch code or weights, or that decide dtypes. None of them changes a name.
_LEFT_OUT_SETTINGS = re.compile(r"_?(attn|experts)_implementation.*|auto_map|quantization_config|(torch_)?dtype")


class NoAnswer(Exception):
    """transformers is not installed, or cannot do this for the model. The text says why."""


@contextmanager
def _asking(what: str) -> Iterator[None]:
    try:
        yield
    except NoAnswer:
        raise
    except Exception as error:  # a model's own code may raise anything
        raise NoAnswer(printable(f"transformers could not {what} ({type(error).__name__}: {error!s:.200})")) from error


def _library(module: str = "") -> Any:
    try:
        importlib.import_module("transformers")
    except ImportError:
        raise NoAnswer("transformers is not installed") from None
    with _asking("be imported"):
        return importlib.import_module(f"transformers{module}")


def classes_for(config: dict[str, Any]) -> list[str]:
    """The names of the classes that the Auto classes have for this type of model."""
    kind = str(config.get("model_type"))
    found: list[str] = []
    for title, mapping in vars(_library(".models.auto.modeling_auto")).items():
        if title.endswith("_MAPPING_NAMES") and title.startswith("MODEL_"):
            names = mapping.get(kind, ())
            found += [names] if isinstance(names, str) else names
    return list(dict.fromkeys(found))


def _harmless(config: Any) -> Any:
    if isinstance(config, list):
        return list(map(_harmless, config))
    if not isinstance(config, dict):
        return config
    return {
        key: False if key == "use_pretrained_backbone" else _harmless(value)
        for key, value in config.items()
        if not _LEFT_OUT_SETTINGS.fullmatch(key)
    }


def _built(name: str, config: dict[str, Any], tensors: int, dtype: str) -> Any:
    library, modeling = _library(), _library(".modeling_utils")
    with _asking(f"build {name}"):
        build_limits.check_counts(config)
        kind: Any = getattr(library, name, None)
        if modeling.PreTrainedModel not in getattr(kind, "__mro__", ()):
            raise NoAnswer(printable(f"transformers {library.__version__} has no model class {name:.100}"))
        shipped = _library(".models.auto.configuration_auto").CONFIG_MAPPING_NAMES.get(config.get("model_type"))
        config_class = getattr(library, shipped) if shipped else kind.config_class
        decoded = getattr(config_class, "_decode_special_floats", dict)  # JSON has no infinity
        settings = config_class.from_dict(decoded(_harmless(config)))
        return run_shielded(lambda: _on_the_meta_device(kind, settings, tensors, dtype))


def _on_the_meta_device(kind: Any, settings: Any, tensors: int, dtype: str) -> Any:
    # In a job with ZeRO-3, transformers would otherwise split this model over the ranks too.
    with torch.random.fork_rng(devices=[]), _library(".modeling_utils").set_zero3_state(), torch.device("meta"):
        with build_limits.parts_in_proportion(tensors):
            model = kind._from_config(settings, dtype=getattr(torch, dtype), attn_implementation="eager")
        model.tie_weights()  # which 5.0 leaves undone on the meta device
    return model


class Blueprint:
    """Only a class that transformers ships is built, never code that a config names.

    `tensors` is how many weights are to be compared with it, which bounds how large it may get.
    """

    def __init__(self, name: str, config: dict[str, Any], tensors: int, dtype: str | None = None) -> None:
        self.name, self._dtype = name, dtype or "float32"
        self._model = model = _built(name, config, tensors, self._dtype)
        self._version = pretrained_v4 if _library().__version__.startswith("4.") else pretrained_v5
        state = model.state_dict(keep_vars=True)
        self._tensors = {name: tensor for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        self.parameters = [name for name, _ in model.named_parameters()]
        self.unsaved = frozenset(model._keys_to_ignore_on_save or ())

    @classmethod
    def of(cls, model: Any, tensors: int) -> "Blueprint":
        """For a live model."""
        with _asking("write the model's config as JSON"):
            name, config = shipped_class_and_config(model)
        return cls(name, config, tensors)

    @cached_property
    def ties(self) -> list[list[str]]:
        """Each group of names that stand for one tensor."""
        groups: dict[int, list[str]] = {}
        for name, tensor in self._tensors.items():
            groups.setdefault(id(tensor), []).append(name)
        return [names for names in groups.values() if len(names) > 1]

    def missing(self, names: Iterable[str]) -> list[str]:
        """What from_pretrained would fill at random."""
        present = {id(self._tensors[name]) for name in names if name in self._tensors}
        return [name for name, each in self._tensors.items() if id(each) not in present and not self.may_lack(name)]

    def may_lack(self, name: str) -> bool:
        patterns = self._model._keys_to_ignore_on_load_missing or ()
        return name in self.unsaved or any(re.search(pattern, name) for pattern in patterns)

    def ignores(self, name: str) -> bool:
        """Whether from_pretrained passes over a name that the model does not have, as older files hold some."""
        patterns = self._model._keys_to_ignore_on_load_unexpected or ()
        return name.endswith(self._unsaved_buffers) or any(re.search(pattern, name) for pattern in patterns)

    @cached_property
    def _unsaved_buffers(self) -> tuple[str, ...]:
        names = (name for name, _ in self._model.named_buffers() if name not in self._tensors)
        return tuple({".".join(name.split(".")[-2:]) for name in names})

    @property
    def embedding(self) -> str | None:
        """The name of the weight that has a row for each token."""
        try:
            weight = self._model.get_input_embeddings().weight
        except (AttributeError, NotImplementedError):
            return None
        return next((name for name, tensor in self._tensors.items() if tensor is weight), None)

    def dtype_of(self, name: str) -> str:
        """What from_pretrained makes of a floating-point tensor, given the dtype that this was built with."""
        if self._kept_in_fp32 and self._kept_in_fp32.search(name):
            return "float32"
        tensor = self._tensors.get(name)
        return DTYPE_NAMES[tensor.dtype] if tensor is not None and tensor.is_floating_point() else self._dtype

    @cached_property
    def _kept_in_fp32(self) -> re.Pattern[str] | None:
        model = self._model
        modules = [
            *(model._keep_in_fp32_modules or () if self._dtype == "float16" else ()),
            *(model._keep_in_fp32_modules_strict or () if self._dtype in ("float16", "bfloat16") else ()),
        ]
        return self._version.pattern_for(modules) if modules else None

    def from_files(self, weights: Weights) -> tuple[Weights, list[str]]:
        """As from_pretrained renames and fuses them, and the conversions that it took. Unknown names stay."""
        with _asking(f"convert the weights of {self.name}"):
            return self._version.from_files(self._model, self._tensors, weights)

    def to_files(self, weights: Weights, conversions: list[str] | None) -> Weights:
        """As save_pretrained writes them, for a model that was loaded with these conversions or built anew."""
        with _asking(f"convert the weights of {self.name}"):
            return self._version.to_files(self._model, weights, conversions)
