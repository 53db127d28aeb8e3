"""DeepSpeed's folders of a model that was spread over ranks. That they resume is tested with the live engines."""

import shutil

import pytest
from support.parallel_engines import Parallel
from support.ranks import on_ranks
from support.trees import assert_same

import shardckpt

pytest.importorskip("deepspeed")
pytestmark = pytest.mark.slow
KINDS = ("zero1+pipe2+drifted", "zero2+ep2", "zero3+tp2", "zero0+ep2", "zero2+tp2")


def save_both_ways(root):
    for kind in KINDS:
        setup = Parallel(kind, 0)
        setup.train(range(2))
        shardckpt.save(setup.engine, root / kind / "live")
        setup.engine.save_checkpoint(str(root / kind / "stock"), client_state={"rank": setup.engine.global_rank})
    # Megatron-DeepSpeed says in this way how its parameters are split.
    for name, replicated in (("plain", [r"0.\w+", r"2.\w+", r"\d+.row.bias"]), ("endless", [r"(\w+)+x"])):
        info = {"tp_replicated_parameter_patterns": replicated, "parameter_with_row_parallelism_patterns": [r".*row.w"]}
        setup.engine.save_checkpoint(str(root / name), client_state={"universal_checkpoint_info": info})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    on_ranks(2, save_both_ways, root := tmp_path_factory.mktemp("deepspeed"))
    return root


@pytest.mark.parametrize("kind", KINDS[:2])
def test_layers_and_experts_give_the_tree_of_the_live_engine(saved, run, kind):
    shardckpt.convert(saved / kind / "stock", run)
    converted, live = shardckpt.read(run), shardckpt.read(saved / kind / "live")
    assert_same(dict(sorted(converted["model"].items())), dict(sorted(live["model"].items())))
    assert_same(*(dict(sorted(tree["optimizer"]["state"].items())) for tree in (converted, live)))
    assert_same(converted["engine"], live["engine"])


def resume_from_patterns(root, run):
    ours, theirs = Parallel("zero2+tp2", 1), Parallel("zero2+tp2+opaque", 2)
    shardckpt.resume(ours.engine, root / "zero2+tp2/live")
    target = {"engine": theirs.engine, "rank": None}
    shardckpt.resume(target, run.with_name("slices"))
    shardckpt.resume(theirs.engine, run)
    return theirs.train(range(2, 4)) == ours.train(range(2, 4)), target["rank"]


def test_slices_are_joined_only_where_the_files_say_how(saved, tmp_path):
    for name, source in (("joined", "plain"), ("slices", "zero2+tp2/stock"), ("unsafe", "endless")):
        shardckpt.convert(saved / source, tmp_path / name)
    joined, live = (shardckpt.read(run)["model"] for run in (tmp_path / "joined", saved / "zero2+tp2/live"))
    assert joined.keys() == live.keys()
    assert_same([joined["3.row.weight"], joined["0.weight"]], [live["3.row.weight"], live["0.weight"]])
    for name in ("slices", "unsafe"):
        assert list(shardckpt.read(tmp_path / name)["model"])[:2] == ["0.weight.@slice0of2", "0.weight.@slice1of2"]
    assert on_ranks(2, resume_from_patterns, saved, tmp_path / "joined") == [(True, 0), (True, 1)]


@pytest.mark.parametrize("kind", KINDS)
def test_each_empty_or_missing_file_is_named(saved, tmp_path, kind):
    folder = shutil.copytree(saved / kind / "stock", tmp_path / "stock")
    assert not shardckpt.verify(folder).findings
    for file in sorted(folder.glob("*/*.pt")):
        data = file.read_bytes()
        file.write_bytes(b"")
        assert f"{file.name} is empty" in shardckpt.verify(folder).findings[0].problem
        file.unlink()
        # The files of the tied layers hold nothing that the masters do not, and some pipelines have none.
        if file.name not in ("layer_00-model_00-model_states.pt", "layer_06-model_00-model_states.pt"):
            assert file.name in shardckpt.verify(folder).findings[0].problem
        file.write_bytes(data)
