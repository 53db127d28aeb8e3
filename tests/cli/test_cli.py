import os
import re
import subprocess
import sys

import pytest
import torch
from support.files import flip, names, shards
from support.trees import assert_same, tensors

import shardckpt


@pytest.fixture
def saved(run):
    model = torch.nn.Linear(3, 2)
    shardckpt.save({"model": model, "epoch": 1}, run, step=10)
    model.weight.data[0, 0] += 0.5
    return shardckpt.save({"model": model, "epoch": 2, "new": None}, run, step=20).path


def test_convert_there_and_back(command, tmp_path, run):
    torch.save(tensors(0), tmp_path / "in.pt")
    assert f"Wrote {run}" in command("convert", tmp_path / "in.pt", f"{run}/")
    assert command("convert", run, tmp_path / "back.pt", "--json")["to"] == "pt"
    assert_same(torch.load(tmp_path / "back.pt"), tensors(0))
    assert "--force" in command("convert", run, tmp_path / "back.pt", code=2)


def test_ls_pin_and_prune(command, run, saved):
    command("pin", run, "--step", 10, "--label", "best")
    rows = [line.split() for line in command("ls", run).splitlines()]
    assert [row[:3] for row in rows[1:-1]] == [
        ["step-00000010", "10", "committed"],
        ["step-00000020", "20", "committed"],
    ]
    assert [each["pins"] for each in command("ls", run, "--json")] == [["best"], []]
    assert command("prune", run, "--keep", 1) == "Nothing to delete.\n"
    command("unpin", run / "step-00000010")
    assert "Would delete" in command("prune", run, "--keep", 1, "--dry-run") and len(names(run)) == 2
    assert command("prune", run, "--keep", 1, "--json")["deleted"] == [str(run / "step-00000010")]


def test_inspect(command, run, saved):
    assert [line.split() for line in command("inspect", run, "--step", 10).splitlines()[1:]] == [
        ["model"],
        ["weight", "float32", "[2,", "3]", "24", "bytes"],
        ["bias", "float32", "[2]", "8", "bytes"],
        ["epoch", "1"],
    ]
    described = command("inspect", saved, "--json")
    assert (described["step"], described["tensors"], described["bytes"]) == (20, 2, 32)


def test_verify(command, run, saved):
    assert command("verify", run).count(": ok") == 2
    flip(shards(saved)[0])
    assert "It costs model.weight, model.bias" in command("verify", run, code=1)
    assert command("verify", run, "--json", code=1)["findings"][0]["path"] == str(saved)
    command("verify", run, "--step", 10)


def test_diff(command, run, saved):
    found = {each["key"]: each for each in command("diff", run / "step-00000010", saved, "--json", code=1)}
    assert list(found) == ["model.weight", "epoch", "new"] and found["epoch"]["description"] == "1 -> 2"
    assert (found["model.weight"]["changed"], found["model.weight"]["max_abs"]) == (1, pytest.approx(0.5))
    assert command("diff", run, saved) == "No differences.\n"


def test_cp_is_independent_repeatable_and_refuses_damage(command, run, saved, tmp_path):
    copy = tmp_path / "copy"
    command("cp", run, copy)
    assert command("cp", run, copy, "--json")["bytes_written"] == 0
    command("cp", run, copy, "--step", 10)
    assert [each.step for each in shardckpt.checkpoints(copy)] == [10, 20]
    flip(shards(saved)[0])
    assert "corrupt" in command("cp", run, tmp_path / "never", code=1) and not list(tmp_path.glob("never/*/manifest"))
    command("verify", copy)


def test_errors_have_a_code_and_no_traceback(command, run, saved, tmp_path):
    assert command("ls", tmp_path / "absent", code=2).startswith(f"error: {tmp_path / 'absent'}")
    assert command("inspect", run, "--step", 3, "--json", code=2)["error"] == "NotFoundError"
    assert "a part of the path is a file" in command("convert", run, saved / "manifest/x/out.pt", code=3)
    command("ls", "--no-such-flag", code=2)


def test_names_from_a_file_stay_text(command, run, tmp_path):
    name = "../\x1b]0;x\x07[bold]\nline"
    flip(shards(shardckpt.save({name: torch.ones(2)}, run).path)[0])
    for printed in (command("inspect", run), command("verify", run, code=1)):
        assert r"../\x1b]0;x\x07[bold]\nline" in printed and "\x1b" not in printed


def test_ls_inspect_and_verify_start_without_torch(run, saved):
    script = (
        "import sys\n"
        "sys.modules['torch'] = None\n"
        "from shardckpt.cli.main import app\n"
        "for name in ('ls', 'inspect', 'verify'):\n"
        "    assert not app([name, sys.argv[1]], standalone_mode=False)"
    )
    subprocess.run([sys.executable, "-c", script, run], check=True)


def test_a_terminal_gets_a_progress_bar(run, saved):
    reader, terminal = os.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    subprocess.run([sys.executable, "-m", "shardckpt", "verify", run], stderr=terminal, check=True, env=environment)
    assert b"Verifying" in os.read(reader, 1 << 16)
    os.close(reader)
    os.close(terminal)


def test_diff_across_dtypes_shapes_and_many_slabs(tmp_path):
    large = torch.zeros(20_000_000)
    first = {"large": large, "cast": torch.tensor([1.0, 1.001]), "shape": torch.ones(2), "nan": torch.tensor(torch.nan)}
    shardckpt.save(first, tmp_path / "a")
    large[[0, -1]] = torch.tensor([1.0, -3.0])
    shardckpt.save({**first, "cast": first["cast"].bfloat16(), "shape": torch.ones(3)}, tmp_path / "b")
    assert [(each.key, each.changed, each.max_abs) for each in shardckpt.diff(tmp_path / "a", tmp_path / "b")] == [
        ("large", 2, 3.0),
        ("cast", 1, pytest.approx(0.001, rel=1e-3)),
        ("shape", None, None),
    ]


def test_metrics_and_selectors(command, run):
    weight = torch.nn.Parameter(torch.ones(2))
    for step, loss in ((1, 0.25), (2, 0.125), (3, 0.5), (4, 0.1)):
        weight.data.fill_(float("nan") if step == 4 else step)
        shardckpt.save({"w": weight}, run, step=step, metrics={"loss": loss})
    assert re.search(r"METRICS.*loss=0.25\n.*loss=0.1 +NaN", command("ls", run), re.S)
    assert "step-00000002" in command("inspect", run, "--step", "min:loss")
    assert "step-00000001" in command("pin", run, "--step", "1", "--label", "first")
    assert "step-00000001" in command("unpin", run, "--step", "first")
    assert command("prune", run, "--keep-best", "min:loss=1") == f"Deleted {run / 'step-00000001'}\n"
    command("verify", run, "--step", "no such thing", code=2)


def test_version_and_short_help(command):
    assert re.fullmatch(r"shardckpt \d+\.\d+\.\d+\n", command("--version"))
    assert command("-h") == command("--help") and "--dtype" in command("average", "-h")


def test_diff_and_average_take_foreign_files(command, tmp_path, run):
    torch.save({"w": torch.ones(2)}, file := tmp_path / "a.pt")
    shardckpt.save({"w": torch.tensor([1.0, 3.0])}, run)
    assert "1 of 2 elements differ, by up to 2" in command("diff", file, run, code=1)
    assert "mean of 2 checkpoints" in command("average", file, run, mean := tmp_path / "mean.safetensors")
    assert "by up to 1" in command("diff", file, mean, code=1)
    assert "two or more" in command("average", file, tmp_path / "other", code=2)
