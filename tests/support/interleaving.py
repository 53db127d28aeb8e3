"""Runs two jobs on one disk or store in memory, and decides whose operation comes next."""

import threading
from concurrent.futures import ThreadPoolExecutor


class Turns:
    """The jobs alternate, for as many operations as each of `lengths` says. Then each runs to its end."""

    def __init__(self, lengths):
        self._lengths = list(lengths)
        self._gates = [threading.Semaphore(1), threading.Semaphore(0)]
        self._has_ended = [False, False]
        self._own = threading.local()

    @property
    def are_used_up(self):
        return not self._lengths

    def run(self, disk, *jobs):
        disk.before = self._before
        try:
            with ThreadPoolExecutor(2) as threads:
                return list(threads.map(self._work, (0, 1), jobs))
        finally:
            disk.heal()

    def give_way(self):
        """Lets the other job go on. A job that waits for the other has to call this."""
        number = self._own.number
        if not self._has_ended[1 - number]:
            self._gates[1 - number].release()
            self._gates[number].acquire()

    def _work(self, number, job):
        self._own.number = number
        self._gates[number].acquire()
        try:
            return job()
        finally:
            self._has_ended[number] = True
            self._gates[1 - number].release()

    def _before(self, operation, path):
        number = self._own.number
        if operation == "sync" or self.are_used_up or self._has_ended[1 - number]:  # no job can see another's sync
            return
        while self._lengths[:1] == [0] and not self._has_ended[1 - number]:
            self._lengths.pop(0)
            self.give_way()
        if self._lengths:
            self._lengths[0] -= 1


def each_interleaving(trial, switches, lengths=()):
    """Calls `trial(turns)` for each way to interrupt the jobs up to `switches` times. Returns how many there are."""
    trial(turns := Turns(lengths))
    if not turns.are_used_up:  # a job ended before its turn did
        return 0
    total, length = 1, 1
    while switches and (found := each_interleaving(trial, switches - 1, (*lengths, length))):
        total, length = total + found, length + 1
    return total
