"""Progress callbacks that hold up or stop a call."""

import threading


def stop_halfway(done, total):
    if total / 2 < done < total:
        raise KeyboardInterrupt


class Gate:
    """A progress callback that holds the save up until it is opened."""

    def __init__(self):
        self.opened = threading.Event()

    def __call__(self, *_):
        assert self.opened.wait(60)
