"""Two jobs that claim or delete one folder at once. Whoever is given a claim keeps its owner file and its mark."""

import errno
from contextlib import suppress
from functools import partial

import pytest
from support.disk import Disk, Killed
from support.interleaving import each_interleaving
from support.memory_bucket import MemoryBucket
from support.runs import fill, state

import shardckpt
from shardckpt.format import names
from shardckpt.run import claims, owners
from shardckpt.run.folders import examine

FOLDER = names.folder_name(1, 1, 1)


class ListsInSteps(Disk):
    """As a mounted filesystem does: first the names, then each entry. Newest first is the order that misleads."""

    def names(self, folder):
        return super().list(folder).keys()

    def list(self, folder):
        entries = {}
        for name in reversed(self.names(folder)):
            with suppress(FileNotFoundError):
                entries[name] = self.stat(f"{folder}/{name}")
        return entries


def claim(run, seen):
    return claims.Claim.for_save(run, 1, 1, [])


def adopt(run, seen):
    return claims.Claim.for_save(run, 1, 1, [seen])


def delete(run, seen):
    claims.delete(seen)


def delete_and_claim(run, seen):
    claims.delete(seen)
    return claim(run, seen)


def race(kind, jobs, turns):
    storage = kind()
    (run := storage / "run").make_folder()
    if claim not in jobs:
        (run / FOLDER).make_folder()
        (run / FOLDER / names.INCOMPLETE).touch()
    seen = examine(run / FOLDER)  # a folder that has only just been made looks like empty debris
    given = list(filter(None, turns.run(storage, *(partial(job, run, seen) for job in jobs))))
    for each in given:
        assert each.folder.names() == {each.owner, names.INCOMPLETE}
        each.release()
    assert not owners.at_work


PAIRS = [(claim, claim), (claim, delete), (claim, adopt), (adopt, adopt), (adopt, delete), (delete, delete_and_claim)]


@pytest.mark.parametrize("switches", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("jobs", PAIRS, ids=lambda jobs: "-".join(job.__name__ for job in jobs))
@pytest.mark.parametrize("kind", [ListsInSteps, MemoryBucket])
def test_a_claim_holds_however_two_jobs_interleave(kind, jobs, switches, monkeypatch, record_property):
    monkeypatch.setattr(owners, "at_work", set())
    cases = sum(each_interleaving(partial(race, kind, order), switches) for order in {jobs, jobs[::-1]})
    record_property("cases", cases)
    assert cases > 10


def test_a_folder_that_keeps_losing_its_files_ends_the_save():
    disk = Disk()
    disk.before = lambda operation, path: operation == "list" and "step-" in path and disk.node(path).entries.clear()
    with pytest.raises(shardckpt.StorageError, match="keep vanishing"):
        shardckpt.save({"step": 1}, disk / "run", step=1)
    assert len((disk / "run").names()) == 1


def test_W8_without_the_right_to_delete_a_commit_is_noted_and_debris_passed_over():
    def refuse(operation, path):
        if operation == "remove" and disk.node(path):
            raise PermissionError(errno.EPERM, "Operation not permitted", path)

    def kill(*_):
        raise Killed

    run = (disk := Disk()) / "run"
    disk.before = refuse
    with pytest.raises(Killed):
        fill(run, 1, progress=kill)
    (path,) = fill(run, 1)
    assert shardckpt.resume(state(), run) == 1
    disk.node(f"{path}/manifest").data += b"x"
    with pytest.raises(shardckpt.DamagedError):
        shardckpt.resume(state(), run)
