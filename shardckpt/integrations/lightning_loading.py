"""Reads our folders for Lightning, also in the two places that ask no plugin and expect a file."""

import tempfile
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import cli
from lightning.pytorch.core import module, saving

from shardckpt.api.read import read_tree
from shardckpt.api.session import current_session
from shardckpt.checkpoint.selection import Key, keys_from
from shardckpt.errors import MismatchError, NotFoundError, UnsupportedError
from shardckpt.format.manifest import MODULE
from shardckpt.format.trees import leaves
from shardckpt.integrations.lightning_folders import is_folder, with_configs_restored
from shardckpt.loading.match.reviving import Reviver
from shardckpt.loading.whole import Placing
from shardckpt.run.listing import Run
from shardckpt.run.selectors import one_checkpoint
from shardckpt.state.values.leaves import ForeignObject
from shardckpt.storage.location import PathLike, locate
from shardckpt.text import shown, some_of

_HYPERPARAMETERS = "hyper_parameters"


def read_checkpoint(folder: PathLike, keys: list[Key] | None = None) -> dict[str, Any]:
    """An object comes back as its class where that is imported, and otherwise as a ForeignObject."""
    reviver = Reviver(current_session().frameworks, refused=lambda _: None)
    return with_configs_restored(read_tree(folder, reviver, Placing.checked(None, "cpu"), keys=keys_from(keys)))


@cache
def teach_lightning() -> None:
    """Anything but one of our folders goes to Lightning's own code, untouched."""
    saving.pl_load = _also_from_a_folder(saving.pl_load)
    module._load_from_checkpoint = _with_whole_hyperparameters(module._load_from_checkpoint)
    if hasattr(cli.LightningCLI, "_parse_ckpt_path"):  # older versions take no hyperparameters from a file either
        cli.LightningCLI._parse_ckpt_path = _through_a_file(cli.LightningCLI._parse_ckpt_path)


def _is_ours(path: Any) -> bool:
    is_a_path = isinstance(path, str | Path) and not str(path).startswith("http")
    return is_a_path and is_folder(path) and bool(Run(locate(path)).folders)


def _also_from_a_folder(load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load)
    def load_either(path: Any, *args: Any, map_location: Any = None, **kwargs: Any) -> Any:
        if not _is_ours(path):
            return load(path, *args, map_location=map_location, **kwargs)
        saved = one_checkpoint(Run(locate(path)), None).open(current_session().workspace).tree
        if "optimizer_0" in saved or "state_dict" not in saved:
            raise UnsupportedError(
                f"{path} is a sharded strategy's, and load_from_checkpoint opens none, not even Lightning's own. Pass "
                "it to the trainer as ckpt_path=, or get its weights with `shardckpt convert --to state-dict`."
            )
        checkpoint = read_checkpoint(path, [key for key in saved if key != "optimizer_states"])
        weights = checkpoint["state_dict"]
        for name, tensor in weights.items():
            if isinstance(tensor, torch.Tensor):
                weights[name] = tensor.to(_place(getattr(saved["state_dict"].get(name), "device", "cpu"), map_location))
        return checkpoint

    return load_either


def _place(saved: str, map_location: Any) -> Any:
    """Lightning moves the model to the device of its first weight."""
    if isinstance(map_location, str | torch.device):
        return map_location
    if isinstance(map_location, dict):
        return next((to for origin, to in map_location.items() if str(origin).partition(":")[0] == saved), saved)
    is_at_hand = saved == "cuda" and torch.cuda.is_available()
    return saved if is_at_hand and map_location is saving._default_map_location else "cpu"


def _with_whole_hyperparameters(load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load)
    def load_or_refuse(
        kind: type, path: Any, map_location: Any = None, hparams_file: Any = None, *args: Any, **given: Any
    ) -> Any:
        if _is_ours(path) and hparams_file is None:
            _refuse_stand_ins(path, given)
        return load(kind, path, map_location, hparams_file, *args, **given)

    return load_or_refuse


def _hyperparameters_of(path: PathLike) -> dict[str, Any]:
    try:
        return read_checkpoint(path, [_HYPERPARAMETERS])[_HYPERPARAMETERS]
    except NotFoundError:
        return {}


def _refuse_stand_ins(path: PathLike, given: dict[str, Any]) -> None:
    roles = one_checkpoint(Run(locate(path)), None).open(current_session().workspace).roles
    modules = {at[1] for at, role in roles.items() if role.kind == MODULE and at[:1] == (_HYPERPARAMETERS,) and at[1:]}
    objects = {at[0] for at, leaf in leaves(_hyperparameters_of(path)) if at and type(leaf) is ForeignObject}
    if lost := sorted(shown([name]) for name in (modules | objects) - given.keys()):
        raise MismatchError(
            f"Of the hyperparameters in {path}, {some_of(lost)} cannot be rebuilt: a module is saved as its state, and "
            f"an object needs its class imported. Pass {lost[0]}= to load_from_checkpoint."
        )


def _through_a_file(parse: Callable[[Any], None]) -> Callable[[Any], None]:
    @wraps(parse)
    def parse_either(self: Any) -> None:
        command = self.config.get("subcommand")
        path = command and self.config[command].get("ckpt_path")
        if not _is_ours(path):
            return parse(self)
        with tempfile.TemporaryDirectory() as folder:
            torch.save({_HYPERPARAMETERS: _hyperparameters_of(path)}, file := f"{folder}/hyperparameters.ckpt")
            self.config[command]["ckpt_path"] = file
            try:
                parse(self)
            finally:
                self.config[command]["ckpt_path"] = path

    return parse_either
