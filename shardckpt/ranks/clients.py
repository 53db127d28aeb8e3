"""Our own connection to the job's store."""

from typing import Any
from weakref import WeakKeyDictionary


class StoreClients:
    """new_group() and NCCL's first collective hold the job's one client while they wait for the other ranks.

    A background save that shared it could then not go on, while another rank waits for that save.
    """

    def __init__(self) -> None:
        self._by_job: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def of(self, job: object, store: Any) -> Any:
        """`job` is the default process group, so the connection closes when that is destroyed."""
        if job not in self._by_job:
            try:
                self._by_job[job] = store.clone()
            except (AttributeError, NotImplementedError, RuntimeError):  # an older torch, or a store written in Python
                return store
        return self._by_job[job]
