"""Extra memory at three sizes, each figure from a new process. It needs 17 GB of memory and 50 GB of disk."""

import shutil
from pathlib import Path

import torch

import shardckpt
from bench.measure import Settings, clear, extra_memory, in_fresh_processes, table, target
from bench.states import Gpt2, State, training_state

LAYERS = {"1.5 GB": 12, "15 GB": 171}
ONE_TENSOR = "one 4 GB tensor"
EXPORTS = {"pt": "out.pt", "safetensors": "out.safetensors", "hf": "out"}


def _state(size: str) -> State:
    return {"t": torch.rand(1_000_000_000)} if size == ONE_TENSOR else training_state(layers=LAYERS[size])


def _save_or_load(action: str, size: str, run: Path) -> float:
    return extra_memory(getattr(shardckpt, action), _state(size), run)


def _convert(source: Path, destination: Path, to: str) -> float:
    config = source.parent / "config.json" if to == "hf" else None
    only = None if to in ("run", "pt") else ["*"]  # not just the weights
    return extra_memory(shardckpt.convert, source, destination, to=to, only=only, config=config)


def _write_zero_folder(size: str, folder: Path) -> None:
    """Stage 2 on two ranks, laid out by hand: DeepSpeed itself would need several times the memory."""
    with torch.device("meta"):
        shapes = {name: parameter.shape for name, parameter in Gpt2(LAYERS[size]).named_parameters()}
    folder.mkdir()
    module = {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    torch.save({"module": module, "param_shapes": [shapes], "dp_world_size": 2}, folder / "mp_rank_00_model_states.pt")
    master, *moments = (torch.ones(sum(shape.numel() for shape in shapes.values()) // 2) for _ in range(3))
    state = {0: dict(zip(("exp_avg", "exp_avg_sq"), moments, strict=True))}
    saved = {"base_optimizer_state": {"state": state, "param_groups": [{"params": [0]}]}}
    for rank in range(2):
        file = folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": {**saved, "single_partition_of_fp32_groups": [master]}}, file)


def _write_legacy(size: str, file: Path) -> None:
    torch.save(
        {key: item.state_dict() for key, item in _state(size).items()}, file, _use_new_zipfile_serialization=False
    )


def main(settings: Settings) -> None:
    found: dict[str, dict[str, float]] = {}
    for size in (*LAYERS, ONE_TENSOR):
        found[size] = figures = {}
        root = settings.folder / "size"
        for action in ("save", "load"):
            (figures[action],) = in_fresh_processes(0, _save_or_load, action, size, root / "run")
        (root / "config.json").write_text("{}")
        for to, name in EXPORTS.items():
            (figures[f"to {to}"],) = in_fresh_processes(0, _convert, root / "run", root / "exports" / name, to)
            if to == "pt":
                (figures["from pt"],) = in_fresh_processes(
                    0, _convert, root / "exports" / name, root / "exports/run", "run"
                )
            shutil.rmtree(root / "exports")
        sources = {"ZeRO": _write_zero_folder, "legacy pt": _write_legacy} if size in LAYERS else {}
        for name, write in sources.items():
            clear(root)
            root.mkdir()
            in_fresh_processes(0, write, size, root / "source")
            (figures[f"from {name}"],) = in_fresh_processes(0, _convert, root / "source", root / "run", "run")
        clear(root)
    columns = list(found["1.5 GB"])
    table(("Extra MiB", *columns), [(size, *map(figures.get, columns)) for size, figures in found.items()])
    peak = {column: max(figures.get(column, 0) for figures in found.values()) for column in columns}
    target("save and load, MiB", max(peak.pop("save"), peak.pop("load")), at_most=320)
    target("conversion, MiB", max(peak.values()), at_most=512)
