"""Waiting for a condition instead of for a length of time."""

import time

PATIENCE = 60.0  # Seconds. Only a failing test waits this long.


def eventually(condition, timeout=PATIENCE):
    """Poll `condition` until it gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} still gives {result!r} after {timeout} s"
        time.sleep(0.01)
    return result
