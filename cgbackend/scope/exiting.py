"""A rank that ends right after a collective must not abort."""

import atexit
import functools
import time

_SECONDS_FOR_GLOO = 0.25


@functools.cache
def leave_time_for_gloo() -> None:
    """Have this process stand still for a moment when it exits.

    gloo's thread wakes the caller first, and only then lets go of the collective's tensors, for which it takes the GIL.
    If it is still waiting for the GIL when Python shuts down, the process aborts. It needs only a turn on a core,
    but torch has no call that waits for it: the thread outlives `destroy_process_group` while anything holds the group.
    """
    atexit.register(time.sleep, _SECONDS_FOR_GLOO)
