"""spec/format.md against the code: an independent reader, stock safetensors, and one bad input for each rule."""

import os
import re

import pytest
import safetensors.torch
import torch
from support import spec_reader
from support.files import ROOT, flip, shards
from support.forgery import Forgery, wrap
from support.rank_states import save_mixed
from support.ranks import on_ranks
from support.trees import assert_same, tensors

import shardckpt
from shardckpt import DamagedError, UnsupportedError
from shardckpt.format import limits

TESTED_ELSEWHERE = {
    "D1": "test_only_a_load_through_dcp_unpickles",
    "D2": "test_does_not_fall_back_to_other_shapes_or_from_a_named_step",
    "I1": "test_known_damage_neither_counts_toward_keep_nor_is_deleted",
    "I2": "test_saving_a_step_again_leaves_the_first_as_it_was",
    "I3": "test_none_of_1000_bit_flips_loads",
    "I4": "test_a_failing_read_is_retried_or_raised_and_never_a_reason_to_fall_back",
    "I5": "test_tied_sequences_stop_pruning_and_ask_for_a_choice",
    "I6": "test_the_only_intact_checkpoint_never_makes_room",
    "I7": "test_nothing_that_a_file_names_is_run",
    "I8": "test_what_is_no_fresh_run_does_not_resume_at_zero",
    "I9": "test_a_marked_checkpoint_with_a_bad_manifest_is_damaged_and_no_debris",
    "K1": "test_a_relaunch_without_resume_spares_the_highest_step_and_warns_once",
    "K2": "test_nan_is_marked_and_the_last_good_checkpoint_stays",
    "K3": "test_keep_best_keeps_the_best_beside_the_newest_and_logs_each_deletion",
    "K4": "test_before_deleting_it_looks_afresh_at_the_victim",
    "K5": "test_before_deleting_it_looks_afresh_at_those_that_count",
    "K6": "test_a_note_of_damage_goes_once_the_checkpoint_verifies",
    "K7": "test_one_checkpoint_that_cannot_be_deleted_does_not_stop_pruning",
    "K8": "test_two_runs_that_share_a_fallback_keep_to_their_own",
    "K9": "test_a_save_that_another_job_overtakes_does_not_prune_its_own_checkpoint",
    "N1": "test_a_newer_release_s_checkpoint_is_listed_kept_and_counted_in_the_order",
    "N2": "test_a_checkpoint_whose_order_is_unknown_stops_a_save_and_a_load_of_the_newest",
    "V1": "test_and_refuses_any_other",
    "V3": "test_what_cannot_be_resharded_says_why_and_changes_nothing",
    "T1": "test_every_command_takes_it",
    "T2": "test_a_load_does_not_pass_over_a_newer_stock_checkpoint",
    "T3": "test_only_what_a_trainer_left_is_deleted",
    "T4": "test_a_pin_at_any_moment_of_a_rotation_keeps_the_whole_folder_or_raises",
    "T5": "test_a_deletion_that_is_cut_short_leaves_no_damage_and_the_next_ends_it",
    "W1": "test_removing_any_one_sync_fails_the_sweep",
    "W2": "test_a_damaged_old_shard_does_not_poison_the_next_save",
    "W3": "test_pruning_touches_only_our_own_files",
    "W4": "test_deleting_never_follows_a_link",
    "W5": "test_a_pin_at_any_moment_of_a_deletion_holds_or_raises",
    "W6": "test_saves_commit_with_one_warning_and_others_can_prune",
}


def test_every_rule_has_a_test():
    spec = (ROOT / "spec/format.md").read_text()
    sources = "".join(file.read_text() for file in ROOT.glob("tests/**/test_*.py"))
    here = set(re.findall(r"def test_([A-Z]\d+)_", sources)) | {case.split()[0] for case in BAD}
    assert set(re.findall(r"\*\*\[(\w+)\]", spec)) == here | TESTED_ELSEWHERE.keys()
    assert all(f"def {name}(" in sources for name in TESTED_ELSEWHERE.values())


def varied():
    tied = torch.randn(300, 500)
    odd = {"complex": torch.randn(3, dtype=torch.complex128), "flag": torch.tensor(True), "none": torch.zeros(0, 2)}
    return {
        "a": tied,
        "b": tied,
        1: torch.randn(7).bfloat16(),
        "1": torch.ones(3),
        **odd,
        "rest": [(2**70, None), {"x"}],
    }


@pytest.mark.parametrize("compress", [False, True])
def test_a_reader_written_from_the_spec_gets_the_tree(run, small_shards, compress):
    saved = varied()
    tree, _ = spec_reader.read(shardckpt.save(saved, run, compress=compress).path)
    assert_same(tree, saved)
    assert tree["a"] is tree["b"]


def test_it_also_joins_the_boxes_of_many_ranks(run):
    on_ranks(3, save_mixed, run)
    tree, own = spec_reader.read(run / "step-00000001")
    assert_same([tree["rows"], tree["position"]], [torch.arange(60.0).view(12, 5), 0])
    assert [values["position",] for values in own] == [0, 10, 20]
    assert [values["norm", "running_mean"].tolist() for values in own] == [[1, 1], [2, 2], [3, 3]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_the_digest_of_an_omitted_tensor(run, dtype):
    model = torch.nn.Linear(3, 4, dtype=dtype)
    model.weight.requires_grad_(False)
    tree, _ = spec_reader.read(shardckpt.save(model, run, trainable_only=True).path)
    assert tree["model"]["weight"][1]["digest"] == spec_reader.omitted_digest(model.weight.data)


@pytest.mark.parametrize("compress", [False, True])
def test_R9_stock_safetensors_opens_every_shard(run, small_shards, compress):
    saved = varied()
    files = shards(shardckpt.save(saved, run, compress=compress).path)
    entries = {key: tensor for file in files for key, tensor in safetensors.torch.load_file(file).items()}
    if compress:
        assert list(entries) == ["planes"]
    else:
        assert_same([entries["a[131:262,0:500]"], entries["flag"]], [saved["a"][131:262], saved["flag"]])
        assert entries["complex"].dtype == torch.uint8 and len(entries) == 7


def test_a_shard_is_these_literal_bytes(run):
    (file,) = shards(shardckpt.save({"w": torch.tensor([1, 2], dtype=torch.int16)}, run).path)
    header = b'{"__metadata__":{"format": "pt"},"w":{"dtype":"I16","shape":[2],"data_offsets":[0,4]}}'
    assert file.read_bytes() == b"\xf8\x0f\0\0\0\0\0\0" + header.ljust(4088) + b"\x01\0\x02\0"


@pytest.fixture
def forgery(run):
    shardckpt.save({"t": torch.zeros(2, 3)}, run, step=1)
    return Forgery(shardckpt.save({"t": torch.ones(2, 3), "u": torch.ones(4000)}, run, step=2, compress=True).path)


def test_R1_a_flipped_version_bit_is_damage(forgery, run):
    flip(forgery.folder / "manifest", 24, 1)
    assert shardckpt.resume({"t": torch.empty(2, 3)}, run) == 1


def test_R2_a_newer_version_is_refused_and_neither_passed_over_nor_pruned(forgery, run):
    forgery.write(version=2)
    with pytest.raises(UnsupportedError, match="format 2.*Upgrade"):
        shardckpt.read(run)
    assert shardckpt.prune(run, keep=1, damaged=True) == []
    assert [each.status for each in shardckpt.checkpoints(run)].count("needs upgrade") == 1


def test_a_checkpoint_with_an_unknown_dtype_is_not_pruned(forgery, run):
    forgery.contents["tensors"][0][0] = "float3"
    forgery.write()
    shardckpt.save({"t": torch.ones(2, 3)}, run, step=3, keep=1)
    assert [each.step for each in shardckpt.checkpoints(run)] == [2, 3]


def test_R3_unknown_fields_are_ignored(forgery, run):
    for fields in (forgery.manifest, forgery.contents, forgery.index, forgery.index["shards"][0]):
        fields["added later"] = [1]
    forgery.write()
    assert shardckpt.read(run)["t"].sum() == 6


def test_V4_unequal_copies_are_warned_of_in_a_few_words(forgery, run, caplog):
    forgery.manifest["unequal"] = ["\x1b[2J" + "t" * 10_000] * 1000
    forgery.write()
    assert shardckpt.read(run)["t"].sum() == 6
    (warning,) = caplog.messages
    assert "has only one rank's values" in warning and warning.isprintable() and len(warning) < 2000


def nested(depth):
    return ["list", nested(depth - 1)] if depth else 0


def first_shard(forgery):
    return forgery.index["shards"][0]


def layout(forgery):
    return forgery.contents["layouts"][forgery.contents["tensors"][0][1]]


def put(container, key, value):
    container[key] = value


BAD = {
    "R2 feature": (UnsupportedError, lambda f: f.manifest["requires"].append("holograms")),
    "R2 algorithm": (UnsupportedError, lambda f: put(f.manifest, "digest", "md5")),
    "R2 dtype": (UnsupportedError, lambda f: put(f.contents["tensors"][0], 0, "float3")),
    "L1 metrics": (UnsupportedError, lambda f: put(f.manifest, "metrics", dict.fromkeys(map(str, range(257)), 1))),
    "V4 unequal": (DamagedError, lambda f: put(f.manifest, "unequal", [1])),
    "V4 own_copies": (DamagedError, lambda f: put(f.manifest, "own_copies", "yes")),
    **{
        f"B2 {name!r}": (DamagedError, lambda f, name=name: put(f.manifest, "beside", {name: [1, bytes(16)]}))
        for name in ("../a", "/a", "a/../../b", "a\\..\\..\\b", "C:a", "")
    },
    "R4 path": (DamagedError, lambda f: put(f.manifest["files"], "../step-00000001/manifest", 1)),
    "R4 index": (DamagedError, lambda f: f.manifest["indexes"].append("0" * 32 + ".index")),
    "R5 gap": (DamagedError, lambda f: put(layout(f), 0, [3, 3])),
    "R5 overlap": (DamagedError, lambda f: put(layout(f), 1, [[0, [0, 0], [1, 3]]] * 2)),
    "R5 rank": (DamagedError, lambda f: put(layout(f)[1][0], 0, 1)),
    "R6 name": (DamagedError, lambda f: f.manifest["files"].pop(spec_reader.shard_name(first_shard(f)))),
    "R6 size": (DamagedError, lambda f: put(first_shard(f), "header_size", 8192)),
    "R7 digests": (DamagedError, lambda f: put(first_shard(f), "chunk_size", 4096)),
    "R7 lengths": (DamagedError, lambda f: first_shard(f)["pieces"].pop()),
    "R8 length": (DamagedError, lambda f: put(f.contents["tensors"][0], 0, "float16")),
    "R8 cover": (DamagedError, lambda f: put(f.index["boxes"][0], 0, [1, 0])),
    "R9 alignment": (DamagedError, lambda f: put(first_shard(f), "header_size", 4000)),
    "R10 frame": (DamagedError, lambda f: f.change_shard(first_shard(f), lambda data: put(data, 5, data[5] ^ 1))),
    "R11 tag": (DamagedError, lambda f: put(f.contents, "tree", ["pickle", b""])),
    "L1 nesting": (UnsupportedError, lambda f: put(f.contents, "tree", nested(65))),
    "L1 tensors": (UnsupportedError, lambda f: put(f.contents, "tensors", [0] * 1_000_001)),
    "L1 dimensions": (UnsupportedError, lambda f: put(layout(f), 0, [1] * 33)),
    "L1 elements": (UnsupportedError, lambda f: put(layout(f), 0, [2**24, 2**24 + 1])),
    "L1 shard": (UnsupportedError, lambda f: put(first_shard(f), "data_size", 2**30 + 1)),
    "L1 header": (UnsupportedError, lambda f: put(first_shard(f), "header_size", 2**24)),
    "L1 chunk": (DamagedError, lambda f: put(first_shard(f), "chunk_size", 2**24)),
}


@pytest.mark.parametrize("case", BAD)
def test_a_broken_rule_is_refused(forgery, case):
    error, change = BAD[case]
    change(forgery)
    forgery.write()
    with pytest.raises(error):
        shardckpt.read(forgery.folder)


def test_L1_metadata_that_is_too_large_is_refused_unread(forgery):
    manifest = forgery.folder / "manifest"
    manifest.write_bytes(wrap(b"SHRDCKPM", {"bomb": bytes(256 << 20)}))
    with pytest.raises(UnsupportedError, match="uncompressed size"):
        shardckpt.read(forgery.folder)
    os.truncate(manifest, 1 << 40)
    with pytest.raises(UnsupportedError, match="the limit is 67,108,864"):
        shardckpt.read(forgery.folder)


def test_L1_a_writer_stays_within_the_limits(run, monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 5)
    monkeypatch.setattr(limits, "METADATA_RAW_BYTES", 100_000)
    deep = [0]
    for _ in range(64):
        deep = [deep]
    for value in (deep, torch.zeros([1] * 33), tensors(0, count=6, elements=1), bytes(100_000)):
        with pytest.raises(UnsupportedError, match="limit|nested"):
            shardckpt.save({"x": value}, run)
        assert not run.exists()


def test_the_deepest_tree_that_a_writer_takes_can_be_read(run):
    deep = [0]
    for _ in range(62):
        deep = [deep]
    shardckpt.save({"x": deep}, run)
    assert shardckpt.read(run) == {"x": deep}
