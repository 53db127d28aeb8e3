"""OmegaConf's configs, as the dicts and lists that they stand for."""

import sys
from typing import Any

from shardckpt.state.framework import Config, Framework


def is_config(value: object) -> bool:
    return "omegaconf" in sys.modules and sys.modules["omegaconf"].OmegaConf.is_config(value)


def contents(config: Any, enum_to_str: bool = False) -> Any:
    """Interpolations stay as they are written."""
    return sys.modules["omegaconf"].OmegaConf.to_container(config, enum_to_str=enum_to_str)


def config_of(contents: Any) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.create(contents)


def config_like(config: Any, contents: Any) -> Any:
    library = sys.modules["omegaconf"].OmegaConf
    new = library.create(contents)
    library.set_struct(new, library.is_struct(config))
    library.set_readonly(new, library.is_readonly(config))
    return new


class OmegaConf(Framework):
    configs = (Config(is_config, contents, config_like),)
