"""Changes the status of a process that is already on its way out, for which Python has no call."""

import ctypes
import os
import sys
from contextlib import suppress

_FAILURE = 1


def exit_with_failure(at_once: bool) -> None:
    """Unless `at_once`, Python first ends as usual: the C library is left to call _exit(1) after that."""
    if not at_once and os.name == "posix":
        libc = ctypes.CDLL(None)
        if not libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(_FAILURE), None):
            return
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(_FAILURE)
