import os
import random
import threading
import time

import pytest
from support.files import flip

from shardckpt.format.digests import digest
from shardckpt.format.index import ShardRecord
from shardckpt.host import machine
from shardckpt.host.workspace import Workspace
from shardckpt.shards.locator import InFolder
from shardckpt.shards.reading import in_place, ranges, reader
from shardckpt.shards.reading.ranges import Span, everything, tasks_for
from shardckpt.shards.reading.reader import ShardReader
from shardckpt.storage.linux import address_of
from shardckpt.storage.local import LocalFile
from shardckpt.storage.location import locate

CHUNK = 4096
HEADER = b"h" * 4096


@pytest.fixture(autouse=True)
def small_windows_and_steps(monkeypatch):
    monkeypatch.setattr(ranges, "READ_BYTES", 5 * CHUNK)
    monkeypatch.setattr(in_place, "_READ_STEP_BYTES", 3000)
    monkeypatch.setattr(in_place, "_COPY_STEP_BYTES", 5000)


@pytest.fixture(params=[True, False], ids=["cached", "uncached"])
def either_path(request, monkeypatch):
    monkeypatch.setattr(LocalFile, "is_cached", lambda *_: request.param)


def written(folder, chance):
    data = chance.randbytes(chance.randrange(30 * CHUNK, 40 * CHUNK))
    digests = b"".join(digest(data[at : at + CHUNK]) for at in range(0, len(data), CHUNK))
    shard = ShardRecord(len(HEADER), digest(HEADER), len(data), CHUNK, digests)
    (folder / shard.name).write_bytes(HEADER + data)
    return shard, data


def some_ranges(shard, chance):
    """In no order. They have gaps between them, or overlap as they do where several tensors get the same piece."""
    ends = chance.sample(range(shard.data_size + 1), 2 * chance.choice([1, 2, 3, 9]))
    ends = ends if chance.random() < 0.3 else sorted(ends)
    found = [sorted(pair) for pair in zip(ends[::2], ends[1::2], strict=True)]
    return chance.sample(found, len(found))


def chunks_of(spans):
    return {chunk for span in spans for chunk in range(span.start // CHUNK, (span.stop - 1) // CHUNK + 1)}


@pytest.mark.parametrize("seed", range(20))
def test_windows_hold_each_touched_chunk_once_with_its_spans(tmp_path, seed):
    chance = random.Random(seed)
    shard, _ = written(tmp_path, chance)
    spans = [Span(*each) for each in some_ranges(shard, chance)]
    header, *parts = [part for task in tasks_for(shard, spans) for part in task.in_windows()]
    assert not header.chunks
    assert [chunk for part in parts for chunk in part.chunks] == sorted(chunks_of(spans))
    for part in parts:
        assert part.length <= ranges.READ_BYTES
        assert part.spans == sorted(span for span in spans if chunks_of([span]) & set(part.chunks))


@pytest.mark.parametrize("seed", range(20))
def test_each_span_gets_its_bytes_and_no_others(tmp_path, either_path, seed):
    chance, wanted, expected, seen = random.Random(seed), {}, [], []
    for _ in range(6):
        shard, data = written(tmp_path, chance)
        for start, stop in some_ranges(shard, chance):
            memory = bytearray(b"!" * (stop - start + 2))
            wanted.setdefault(shard, []).append(Span(start, stop, address_of(memoryview(memory)) + 1))
            expected.append((memory, b"!" + data[start:stop] + b"!"))
    ShardReader(InFolder(locate(tmp_path)), Workspace()).read(wanted, lambda *counts: seen.append(counts), threads=2)
    assert all(memory == values for memory, values in expected)
    assert seen[-1][0] == seen[-1][1]


@pytest.mark.parametrize("is_wanted", [True, False])
def test_damage_is_found_to_the_chunk(tmp_path, either_path, is_wanted):
    chance, damage = random.Random(0), []
    shards = [written(tmp_path, chance)[0] for _ in range(4)]
    memory = [bytearray(shard.data_size) for shard in shards]
    addresses = [address_of(memoryview(each)) if is_wanted else 0 for each in memory]
    flip(tmp_path / shards[0].name, shards[0].position(17) + 5)
    os.truncate(tmp_path / shards[1].name, shards[1].position(23) + 100)
    wanted = {shard: [Span(0, shard.data_size, at)] for shard, at in zip(shards, addresses, strict=True)}
    ShardReader(InFolder(locate(tmp_path)), Workspace(), damage=damage).read(wanted, threads=1)
    lost = [chunks_of(each for each in damage if each.shard is shard) for shard in shards]
    assert lost == [{17}, set(range(23, shards[1].chunks)), set(), set()]


def test_more_threads_wait_for_the_storage_than_work_on_what_it_gave(tmp_path, monkeypatch):
    inside, most, lock = {"read": 0, "copy": 0}, {"read": 0, "copy": 0}, threading.Lock()

    def counted(name, function):
        def call(*arguments):
            with lock:
                inside[name] += 1
                most[name] = max(most[name], inside[name])
            time.sleep(0.02)
            with lock:
                inside[name] -= 1
            return function(*arguments)

        return call

    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(LocalFile, "read_into", counted("read", LocalFile.read_into))
    monkeypatch.setattr(reader, "copy_into_place", counted("copy", reader.copy_into_place))
    shards = [written(tmp_path, random.Random(seed))[0] for seed in range(3)]
    ShardReader(InFolder(locate(tmp_path)), Workspace(), from_device=True).read(
        {shard: everything(shard) for shard in shards}
    )
    assert most["copy"] <= 2 < most["read"]
