"""Jobs in which only some ranks have optimizer state that is not per element."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import parallel_engines
from support.parallel_engines import Parallel, convert_stock
from support.ranks import on_ranks

import shardckpt

pytest.importorskip("deepspeed")
pytestmark = pytest.mark.slow


class Lopsided(torch.optim.Optimizer):
    """Each rank has momentum for blocks of a size of its own, or none."""

    def __init__(self, parameters, lr, sizes):
        super().__init__(parameters, {"lr": lr})
        self.size = sizes[dist.get_rank()]

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"] if self.size else ():
            state, blocks = self.state[parameter], parameter.grad.split(self.size)
            state["mean"] = state.get("mean", 0) / 2 + torch.stack([block.mean() for block in blocks])
            parameter -= state["mean"].repeat_interleave(self.size)[: len(parameter)] / 10


# With these, the conversion joins the slices.
INFO = {
    "tp_replicated_parameter_patterns": [r"0.\w+", r"2.\w+", r"\d+.row.bias"],
    "parameter_with_row_parallelism_patterns": [r".*row.w"],
}


def exact_resumes(root, kind, sizes, runs):
    parallel_engines._optimizer = lambda _: partial(Lopsided, sizes=sizes)
    (first := Parallel(kind, 0)).train(range(2))
    if "live" in runs:
        shardckpt.save(first.engine, root / "live")
    convert_stock(first.engine, root, client_state={"universal_checkpoint_info": INFO})
    expected = first.train(range(2, 5))
    for run in runs:
        shardckpt.resume((second := Parallel(kind, 1)).engine, root / run)
        yield second.train(range(2, 5)) == expected


def save_and_resume(root):
    return [
        *exact_resumes(root, "zero1", (None, 5), ["live", "converted"]),
        *exact_resumes(root / "slices", "zero1+tp2", (5, 1), ["converted"]),
    ]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("lopsided")
    return root, on_ranks(2, save_and_resume, root)


def test_the_same_layout_resumes_exactly_also_from_a_conversion(saved):
    assert saved[1] == [[True] * 3] * 2


@pytest.mark.parametrize("name", ["live", "converted"])
def test_another_layout_does_not_start_afresh_in_silence(saved, name):
    model = torch.nn.Sequential(torch.nn.Linear(8, 13), torch.nn.Tanh(), torch.nn.Linear(13, 8))
    target = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    with pytest.raises(shardckpt.MismatchError, match="loads only into an engine of the same layout"):
        shardckpt.load(target, saved[0] / name)


def refusals_on_other_layouts(root, kind, others):
    """Every size divides evenly, so the masters of all these layouts are equally long."""
    (first := Parallel(f"{kind}+blocks+squares", 0)).train(range(2))
    shardckpt.save(first.engine, root / "live")
    convert_stock(first.engine, root)
    expected = first.train(range(2, 4))
    for run in ("live", "converted"):
        shardckpt.resume((same := Parallel(f"{kind}+blocks+squares", 1)).engine, root / run)
        assert same.train(range(2, 4)) == expected
        for other, cause in others.items():
            with pytest.raises(shardckpt.MismatchError, match=f"same layout, and this one differs in {cause}"):
                shardckpt.resume(Parallel(f"{other}+blocks+squares", 1).engine, root / run)


@pytest.mark.parametrize(
    ("world", "kind", "others"),
    [
        (2, "zero2", {"zero3": "stage 3", "zero2+robin": "round_robin"}),
        (2, "zero2+bf16+robin", {"zero2+bf16": "round_robin", "zero1+bf16+acc32+robin": "round_robin"}),
        (2, "zero1+bf16+acc32+robin", {"zero2+bf16+robin": "round_robin"}),
        (4, "zero2+ep2", {"zero2+ep4": "the expert-parallel size", "zero2+ep2+data_first": "use_data_before"}),
    ],
    ids=["stage", "round robin", "round robin that is ignored", "experts"],
)
def test_a_layout_whose_masters_only_have_the_same_sizes_is_refused(tmp_path, world, kind, others):
    on_ranks(world, refusals_on_other_layouts, tmp_path, kind, others)


def beside_another_engine(root):
    (actor := Parallel("zero2+blocks", 0)).train(range(2))
    shardckpt.save({"actor": actor.engine, "critic": Parallel("zero3", 0).engine}, root, step=2)
    again = Parallel("zero2+blocks", 1)
    shardckpt.load({"actor": again.engine, "critic": Parallel("zero2", 1).engine}, root)
    return again.train(range(2, 4)) == actor.train(range(2, 4))


def test_only_the_layout_of_the_optimizer_s_own_engine_counts(tmp_path):
    assert on_ranks(2, beside_another_engine, tmp_path) == [True, True]
