"""rm, cp --all, diff by steps, and the sizes that ls shows."""

import pytest
import torch
from support.files import flip, shards
from support.runs import fill, steps
from torch import nn

import shardckpt
from shardckpt.conversion.verify import check_stock
from shardckpt.run.trainer.output import OutputDir
from shardckpt.text import byte_size


def with_a_base(run, *numbers):
    base = nn.Parameter(torch.ones(50_000), requires_grad=False)
    return [shardckpt.save({"base": base, "w": torch.full((9,), float(step))}, run, step=step).path for step in numbers]


def test_rm_needs_force_for_a_pinned_one_and_the_last_intact_one(command, run):
    *_, last = fill(run, 1, 2, 3, 4)
    shardckpt.pin(run, step=1)
    command("rm", run, "--step", 2)
    assert "pinned" in command("rm", run, "--step", 1, code=2)
    command("rm", run, "--step", 1, "--force")
    flip(shards(last)[0])
    assert "last intact" in command("rm", run, "--step", 3, code=2)
    command("rm", run, "--step", 4)
    assert "no checkpoint of step 9" in command("rm", run, "--step", 9, code=2)
    for _ in shardckpt.follow(run, timeout=0):
        assert "another process reads it" in command("rm", run, "--step", 3, "--force", code=2)
    command("rm", run, "--step", 3, "--force")
    assert not steps(run)


@pytest.mark.parametrize("is_a_trainer_s", [False, True])
def test_cp_all_keeps_links_and_brings_a_copy_up_to_date(command, run, tmp_path, is_a_trainer_s):
    def save(*numbers):
        paths = with_a_base(OutputDir(str(run), check_stock) if is_a_trainer_s else run, *numbers)
        for path in paths if is_a_trainer_s else ():
            (path.parent / "trainer_state.json").write_text("{}")
        return paths

    save(1, 2)
    command("cp", run, backup := tmp_path / "backup", "--all")
    save(3)
    shardckpt.pin(run, step=1)
    copied = command("cp", run, backup, "--all", "--json")["copied"]
    assert [each["bytes_written"] for each in copied[:2]] == [0, 0] and copied[2]["bytes_written"] < 50_000
    listed = shardckpt.checkpoints(backup)
    assert [(shards(each.path)[0].stat().st_nlink, each.pins) for each in listed] == [(3, ("kept",)), (3, ()), (3, ())]

    flip(shards(save(4, 5)[0])[-1])
    assert "NOT COPIED" in command("cp", run, backup, "--all", code=1)
    assert [each.step for each in shardckpt.checkpoints(backup) if each.status == "committed"] == [1, 2, 3, 5]


def test_diff_takes_a_step_for_each_side_and_only(command, run, tmp_path):
    with_a_base(run, 1, 2, 5)
    shardckpt.save({"w": torch.ones(9), "new": 1}, tmp_path / "other", step=1)

    def found(*arguments, code=1):
        return {each["key"]: each["max_abs"] for each in command("diff", *arguments, "--json", code=code)}

    assert found(run, "--step", 1, "--step", 2) == found(run, run, "--step", 1, "--step", 2) == {"w": 1}
    assert found(run, "--step", 1) == {"w": 4}
    assert found(run, tmp_path / "other", "--step", 1, "--only", "w", code=0) == {}
    assert list(found(run, tmp_path / "other", "--step", 1, "--only", "w", "--only", "new")) == ["new"]
    assert "no key typo" in command("diff", run, run, "--only", "typo", code=2)


def test_ls_shows_the_real_size_and_what_each_would_free(command, run):
    def on_disk():
        return sum({file.stat().st_ino: file.stat().st_size for file in run.glob("*/*")}.values())

    with_a_base(run, 1, 2, 3)
    before, listed = on_disk(), command("ls", run, "--json")
    assert command("ls", run).endswith(f"On disk: {byte_size(before)}\n") and before < 2 * listed[0]["size"]
    command("rm", run, "--step", 1)
    assert before - on_disk() == listed[0]["frees"]
