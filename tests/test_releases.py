"""The frozen checkpoints of the 1.1 releases keep opening, whole."""

import decimal
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.features import ENGINES, SETTINGS, Settings, tensors_by_name
from support.files import DATA, names
from support.forgery import Forgery
from support.forms_of_1_1_21 import JOBS, expected_file, numbers_in, stepped
from support.parallel_engines import Parallel
from support.ranks import on_ranks
from support.trees import assert_same, training_state
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardckpt
from shardckpt.integrations.dcp import Reader

FROZEN = DATA / "release-1.1"


@pytest.fixture
def frozen(tmp_path):
    return Path(shutil.copytree(FROZEN / "saved", tmp_path / "runs"))


@pytest.mark.parametrize("name", names(FROZEN / "saved"))
def test_a_frozen_checkpoint_is_whole(frozen, name):
    assert shardckpt.verify(frozen / name).ok
    expected = safetensors.torch.load_file(FROZEN / f"{name}.safetensors")
    assert_same(tensors_by_name(shardckpt.read(frozen / name, rank=0)), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_frozen_checkpoints_keep_their_meaning(frozen, caplog):
    assert shardckpt.checkpoints(frozen / "metrics")[0].metrics == {"loss": 0.5, "tokens": 2**40}
    assert [shardckpt.checkpoints(frozen / name)[0].nan for name in ("nan", "metrics")] == [True, False]
    shardckpt.load(target := {"settings": Settings(SETTINGS.phase)}, frozen / "objects")
    assert_same(vars(target["settings"]), vars(SETTINGS))
    dcp.load(target := {"price": None, "pair": None}, storage_reader=Reader(frozen / "dcp"))
    assert target == {"price": decimal.Decimal("1.5"), "pair": (1, 2)}
    assert [shardckpt.resume(training_state(), frozen / name) for name in ("fsdp1", "drifted")] == [1, 2]
    assert "The first rank's copy is taken" in caplog.text


def resume_and_save_again(root):
    for name, kind in ENGINES.items():
        assert shardckpt.resume(engine := Parallel(kind, 1).engine, root / name) == 2
        shardckpt.save(engine, root / "again" / name)


@pytest.mark.slow
def test_frozen_engines_and_the_trainer_resume(frozen):
    from support.trainers import train

    on_ranks(2, resume_and_save_again, frozen)
    for name in ENGINES:
        assert_same(*(tensors_by_name(shardckpt.read(folder / name)) for folder in (frozen / "again", frozen)), name)
    assert len(train(frozen / "trainer", True)[1]) == 8 and len(shardckpt.checkpoints(frozen / "trainer")) == 4


@pytest.fixture
def last_release(tmp_path):
    return Path(shutil.copytree(DATA / "release-1.1.21", tmp_path / "runs"))


def resume_job(root, job):
    """Also from what today's code has saved of that, and from a conversion."""
    for run in (root / job.__name__ / "run", root / "again", root / "converted"):
        target, shown = job(5)
        assert shardckpt.resume(target, run) == 2
        shardckpt.save(target, root / "again", step=2)
        expected = safetensors.torch.load_file(expected_file(root, job))
        # An engine shows the losses of its next steps, which another CPU rounds differently.
        tolerance = 0 if isinstance(target, dict) else 1e-5
        torch.testing.assert_close(numbers_in(shown()), expected, rtol=tolerance, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.__name__)
def test_each_rank_resumes_what_it_saved_with_1_1_21(last_release, job):
    assert shardckpt.verify(last_release / job.__name__ / "run").ok
    shardckpt.convert(last_release / job.__name__ / "run", last_release / "converted")
    on_ranks(JOBS[job], resume_job, last_release, job)


@pytest.mark.slow
def test_a_trainer_s_folder_of_1_1_21_resumes(last_release, tmp_path):
    from support.trainers import train

    weights, losses = on_ranks(2, train, last_release / "trainer", True)[0]
    unbroken_weights, unbroken_losses = on_ranks(2, train, tmp_path / "unbroken")[0]
    assert losses == pytest.approx(unbroken_losses, rel=1e-4)
    torch.testing.assert_close(weights, unbroken_weights, rtol=1e-3, atol=1e-3)


def test_what_1_1_21_saved_follows_the_rule_at_another_world_size(last_release):
    def weight_from(name, **options):
        model, optimizer = stepped(torch.nn.Linear(4, 4), 5)
        shardckpt.load({"model": model, "optimizer": optimizer}, last_release / name / "run", **options)
        return model.weight.detach()

    def weight_of(name, *ranks):
        files = (last_release / name / f"rank{rank}.safetensors" for rank in ranks)
        return torch.cat([safetensors.torch.load_file(file)["[0]['weight']"] for file in files])

    assert_same(weight_from("drifted"), weight_of("drifted", 0))
    assert_same(weight_from("drifted", rank=1), weight_of("drifted", 1))
    assert_same(weight_from("drifted_hsdp"), weight_of("drifted_hsdp", 0, 1))
    with pytest.raises(shardckpt.MismatchError, match="model.weight: it differs between ranks.*rank="):
        weight_from("stages")
    assert_same(weight_from("stages", rank=1), weight_of("stages", 0, 1))
    assert_same(weight_from("stages", rank=2), weight_of("stages", 2, 3))
    assert shardckpt.read(last_release / "values/run", keys=["position"]) == {"position": {0: 0, 1: 1}}


def nines_on_mesh(ranks):
    return DTensor.from_local(torch.full((2,), 9.0), DeviceMesh("cpu", ranks), [Replicate(), Shard(0)])


def load_on_mesh(run, ranks):
    tensor = nines_on_mesh(ranks)
    shardckpt.load({"t": tensor}, run)
    return tensor.to_local().unique().item()


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "expected"), [([[0, 1], [2, 3]], [0, 1, 2, 3]), ([[0, 2], [1, 3]], [0, 0, 1, 1])])
def test_what_1_1_18_saved_goes_back_only_to_the_same_partners(run, ranks, expected):
    """Each rank saved its number on the first mesh. On the second, the last rank has the same box as then."""
    shutil.copytree(DATA / "release-1.1.18" / "unequal", run)
    assert on_ranks(4, load_on_mesh, run, ranks) == expected


def load_past_a_malformed_copy(run):
    tensor = nines_on_mesh([[0, 1], [2, 3]])
    with pytest.raises(shardckpt.DamagedError, match="a copy of t does not fit its boxes"):
        shardckpt.load({"t": tensor}, run)
    return tensor.to_local().unique().item()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["no tensor", "wrong shape"])
def test_a_malformed_own_copy_is_refused_on_every_rank_before_any_change(run, fault):
    shutil.copytree(DATA / "release-1.1.18" / "unequal", run)
    forgery = Forgery(run / "save-00000001", rank=3)
    if fault == "no tensor":
        forgery.index["own_values"][-1][-1] = None  # in the place of its part
    else:
        forgery.index["own_tensors"], forgery.index["boxes"] = [["float32", [1, 2], "cpu"]], [[[0, 0], [1, 2]]]
    forgery.write()
    assert on_ranks(4, load_past_a_malformed_copy, run) == [9] * 4
