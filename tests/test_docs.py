"""The docs' code and the examples run as they are written."""

import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest
from support.files import ROOT
from support.ranks import free_port, in_new_process

import shardckpt
from shardckpt.cli.main import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S)


def run_blocks(page, folder):
    os.chdir(folder)
    names = {}
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
            continue
        for line in code.splitlines():
            assert not app(shlex.split(line, comments=True)[1:], standalone_mode=False), line
    return True


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    assert in_new_process(run_blocks, page, tmp_path) is True


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / path if path else page
            assert file.exists(), (page, path)
            assert not anchor or anchor in anchors(file), (page, anchor)


def run_example(name, folder):
    os.chdir(folder)
    runpy.run_path(ROOT / "examples" / name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, run, step",
    [
        ("with_trainer.py", "trainer/checkpoint-20", 20),
        ("with_lightning.py", "lightning/last.ckpt", 12),
        ("with_accelerate.py", "accelerate", 3),
    ],
)
def test_a_trainer_example_runs_and_runs_again(tmp_path, name, run, step):
    for _ in range(2):
        in_new_process(run_example, name, tmp_path)
        assert shardckpt.checkpoints(tmp_path / "runs" / run)[-1].step == step


@pytest.mark.slow
@pytest.mark.parametrize("name", ["many_ranks.py", "with_dcp.py"])
def test_a_torchrun_example_resumes_on_another_number_of_ranks(run, name):
    for ranks, steps in ((2, 10), (1, 20)):
        launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(
            [sys.executable, *launch, ROOT / "examples" / name, run, str(steps)], check=True, env=environment
        )
    assert [(each.step, each.ranks) for each in shardckpt.checkpoints(run)] == [(10, 2), (20, 1)]


@pytest.mark.slow
def test_distilgpt2_resumes_bit_for_bit_after_a_sigkill(tmp_path):
    command = [sys.executable, ROOT / "examples/kill_and_resume.py", "--save-every=2"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "Resumed after step 2. All 6 losses are equal" in printed
