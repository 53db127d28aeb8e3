import enum
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import shardckpt


def round_trip(saved, target, run, **options):
    shardckpt.save(saved, run)
    return shardckpt.load(target, run, **options)


@pytest.mark.parametrize(
    "order", [("slice", "flat", "column"), ("flat", "slice", "column"), ("column", "slice", "flat")]
)
def test_a_flat_buffer_and_its_views_stay_one(run, order):
    def views(flat):
        found = {"flat": flat, "slice": flat[:2], "column": flat.view(3, 2)[:, 1]}
        return {name: found[name] for name in order}

    target = views(flat := torch.zeros(6))
    before = dict(target)
    round_trip({"ema": views(torch.arange(6.0))}, {"ema": target}, run)
    assert flat.tolist() == list(range(6)) and all(target[name] is before[name] for name in order)


def test_views_whose_saved_values_disagree_each_get_their_own(run):
    wide = torch.zeros(2, 4)
    target = {"views": [wide[:, :3], wide[:, 1:]]}
    round_trip({"views": [torch.ones(2, 3), torch.full((2, 3), 2.0)]}, target, run)
    assert [view.unique().tolist() for view in target["views"]] == [[1], [2]]


def test_a_tie_stays_where_the_saved_values_are_equal(run):
    target = {"pair": [tied := torch.zeros(2), tied]}
    round_trip({"pair": [torch.ones(2), torch.ones(2)]}, target, run)
    assert target["pair"][0] is target["pair"][1] is tied and tied.tolist() == [1, 1]


def test_a_fraction_is_not_cut_to_fit_an_integer_that_was_in_its_place(run):
    target = {"rewards": [torch.tensor(0)]}
    round_trip({"rewards": [torch.tensor(0.75), torch.tensor(0.5)]}, target, run)
    assert [reward.item() for reward in target["rewards"]] == [0.75, 0.5]


def test_a_named_tensor_of_another_shape_is_replaced_only_if_it_is_nobody_else_s(run, caplog):
    round_trip({"data": {"rows": torch.ones(3, 2)}}, target := {"data": {"rows": torch.zeros(2, 2)}}, run)
    assert target["data"]["rows"].tolist() == [[1, 1]] * 3 and "A new tensor takes its place" in caplog.text
    weight = nn.Parameter(torch.zeros(2, 2))
    with pytest.raises(shardckpt.MismatchError, match="data.rows: .* shares its memory"):
        shardckpt.load({"data": {"rows": weight.detach()}}, run)


@dataclass
class Rival:
    net: nn.Module


class Color(enum.Enum):
    RED, GREEN = 1, 2


class Phase(enum.Enum):
    TRAIN, TEST = 1, 2


def test_objects_that_a_list_gains_share_no_module_and_take_no_other_type(run):
    pool = [Rival(nn.Linear(1, 1)) for _ in range(3)]
    target = {"pool": [Rival(nn.Linear(1, 1))], "marks": [Color.RED]}
    round_trip({"pool": pool, "marks": [Color.RED, Phase.TEST, Color.GREEN]}, target, run)
    assert [each.net.weight.item() for each in target["pool"]] == [each.net.weight.item() for each in pool]
    assert target["marks"] == [Color.RED, Phase.TEST, Color.GREEN]


def test_a_trained_tensor_in_a_dataclass_stays_the_one_that_the_optimizer_has(run):
    @dataclass
    class Temperature:
        log_alpha: torch.Tensor

    target = {"sac": Temperature(trained := torch.zeros(1, requires_grad=True))}
    round_trip({"sac": Temperature(torch.ones(1, requires_grad=True))}, target, run)
    assert target["sac"].log_alpha is trained and trained.item() == 1
