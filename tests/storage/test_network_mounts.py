"""Kills, two ranks and resharding on real network filesystems. Each rank has a client of its own."""

import itertools
import os
import random

import pytest
import torch
import torch.distributed as dist
from support import network_mounts
from support.files import names
from support.kills import kill_after_a_save
from support.rank_states import load_mixed, save_mixed
from support.ranks import on_ranks, processes
from support.trees import assert_same

import shardckpt

pytestmark = [pytest.mark.xdist_group("servers"), pytest.mark.system]


@pytest.fixture(scope="module", params=["GlusterFS", "weed mount"])
def clients(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("network")
    if os.geteuid() or not os.access("/dev/fuse", os.W_OK):
        pytest.skip("needs root and /dev/fuse")
    if request.param == "weed mount":
        mounting = network_mounts.seaweed(root, request.getfixturevalue("s3_server"))
    elif missing := network_mounts.Brick.missing():
        pytest.skip(f"needs {missing}")
    else:
        mounting = network_mounts.gluster(root)
    with mounting as mounts:
        yield mounts


def on_own_client(clients, call, *arguments):
    return call(clients[dist.get_rank() % 2] / "ranks", *arguments)


def test_two_ranks_save_and_three_load(clients):
    on_ranks(2, on_own_client, clients, save_mixed)
    loaded = on_ranks(3, on_own_client, clients, load_mixed, ["position"])
    assert [position for position, _ in loaded] == [None] * 3
    assert shardckpt.verify(clients[1] / "ranks").ok


def state(step):
    model = torch.nn.ParameterList([torch.full((300_000,), float(step)), torch.ones(300_000)])
    model[1].requires_grad_(False)  # so that its shard is linked
    return {"model": model, "step": step}


def save_until_killed(run, acknowledged, reuse):
    for step in itertools.count(acknowledged.value + 1):
        shardckpt.save(state(step), run, step=step, keep=1, reuse=reuse)
        acknowledged.value = step


def test_after_each_of_10_kills_the_other_client_resumes_from_a_whole_checkpoint(clients, request):
    # A `weed mount` client cannot open another's hard link, once a name that it knew for the file is gone.
    reuse = request.node.callspec.params["clients"] == "GlusterFS"
    chance, acknowledged = random.Random(0), processes.Value("i", 0, lock=False)
    for trial in range(10):
        run, other = clients[trial % 2] / "kills", clients[1 - trial % 2] / "kills"
        kill_after_a_save(save_until_killed, run, acknowledged, chance.uniform(0, 0.15), reuse)
        target = state(0)
        step = shardckpt.resume(target, other)
        assert step >= acknowledged.value
        assert_same([target["step"], list(target["model"])], [step, list(state(step)["model"])])
    result = shardckpt.save(state(step + 1), other, step=step + 1, keep=1, reuse=reuse)
    assert (result.bytes_reused > 1_000_000) == reuse and names(other) == [result.path.name]
