"""Ctrl-C at a chosen point of a call."""

import faulthandler
import sys
import threading


def is_interrupted(call, point, start=threading.Thread.start, within=("",), handler=lambda: None):
    """Interrupts `call` at one of the points where Python can: on entering a function, and after a call to C.

    They count from the first call of `start`, in the files whose paths begin as `within`. Returns False where there
    are fewer. `handler` runs in the `except`, where the traceback still holds all that was cut short.

    Call it only under `on_ranks`: the process is ended 30 s after the last call, to catch hangs that come later.
    """
    passed = 0

    def count(frame, event, _):
        nonlocal passed
        code = frame.f_code
        if event in ("call", "c_return") and (passed or code is start.__code__) and code.co_filename.startswith(within):
            passed += 1
            if passed == point:
                raise KeyboardInterrupt

    faulthandler.dump_traceback_later(30, exit=True)  # a lock that stays held shows as a hang
    try:
        sys.setprofile(count)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        handler()
    except RuntimeError as error:  # threading's own code can turn it into this
        assert isinstance(error.__context__, KeyboardInterrupt)
    return passed >= point
