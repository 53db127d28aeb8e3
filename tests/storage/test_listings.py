"""How many LIST requests a save makes, and that sharing one among folders hides nothing."""

import uuid

import pytest
from support.proxy import in_front_of
from support.trees import tensors

import shardckpt
from shardckpt.storage.location import locate

pytestmark = [pytest.mark.xdist_group("servers"), pytest.mark.oldest]


@pytest.fixture
def url(s3_server):
    return f"{s3_server.url}/{uuid.uuid4().hex}"


def test_a_repeated_save_lists_at_most_15_times_whatever_its_shards_and_keep(s3_server, url, small_shards):
    with in_front_of(s3_server) as proxy:
        for step in range(1, 9):
            shardckpt.save({"x": step}, url, step=step, pin=step < 4)
        for step, options in enumerate([{}, {"keep": 6}, {"keep": 6}], 9):
            proxy.lines.clear()
            shardckpt.save(tensors(step, count=12), url, step=step, **options)
            assert 0 < len(proxy.listings) <= 11  # in a run of 1,000, some of them take further pages
        assert [each.step for each in shardckpt.checkpoints(url)] == [1, 2, 3, *range(6, 12)]
        proxy.lines.clear()
        shardckpt.checkpoints(url)
        assert len(proxy.listings) == 2


@pytest.mark.parametrize("page_keys", [5, 1000])
def test_a_shared_listing_shows_the_pins_and_the_damage_that_pruning_must_heed(url, page_keys, monkeypatch):
    folders = [locate(shardckpt.save({"x": 1}, url, step=step).path) for step in (1, 2, 2, 3)]
    monkeypatch.setattr("shardckpt.storage.buckets.PAGE_KEYS", page_keys)
    (folders[0] / "pin-kept").touch()
    (folders[3] / next(name for name in folders[3].names() if name.endswith(".index"))).remove()
    shardckpt.save({"x": 1}, url, step=4, keep=2)
    left = [(locate(each.path).name, each.status) for each in shardckpt.checkpoints(url)]
    assert left == [
        ("step-00000001", "committed"),
        ("step-00000002-2", "committed"),
        ("step-00000003", "damaged"),
        ("step-00000004", "committed"),
    ]


@pytest.mark.parametrize("status, code", [(400, "InvalidRequest"), (501, "NotImplemented")])
def test_a_server_that_refuses_a_shared_listing_is_asked_for_each_folder(s3_server, url, status, code):
    refusal = (status, {}, f"<Error><Code>{code}</Code></Error>".encode())
    with in_front_of(s3_server) as proxy:
        proxy.interfere = lambda line, _: refusal if "start-after=" in line else None
        for step in range(1, 5):
            shardckpt.save({"x": step}, url, step=step, keep=2)
        assert [each.step for each in shardckpt.checkpoints(url)] == [3, 4]
