"""Keeps Ctrl-C out of gRPC."""

import _thread
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from replay_client.cluster.patience import Patience

Result = TypeVar("Result")
_WAKE_EVERY = 0.1  # a signal that another thread received does not end the main thread's wait


def shielded(work: Callable[[], Result], patience: Patience) -> Result:
    """Does `work` off the main thread, which is the only one that signals interrupt.

    A KeyboardInterrupt inside gRPC's Python code can spoil its count of a channel's calls. Then
    nothing serves that channel any more, and even closing it waits for ever.

    The work outlives an interrupted caller, so it must heed `patience.abandoned`.
    """
    if threading.current_thread() is not threading.main_thread():
        return work()
    results: list[Result] = []
    errors: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.put(error)
        else:
            errors.put(None)

    try:
        _start(run)
        while True:
            with contextlib.suppress(queue.Empty):
                error = errors.get(timeout=_WAKE_EVERY)
                break
    except BaseException:
        patience.abandoned = True
        raise
    if error is None:
        return results[0]
    try:
        raise error
    finally:
        del error  # or it and its traceback would keep each other, and gRPC's calls, until exit


def _start(run: Callable[[], None]) -> None:
    try:
        # `Thread.start` waits on an Event, which a Ctrl-C can leave locked.
        _thread.start_new_thread(run, ())
    except RuntimeError:  # Python is exiting, and starts no more threads
        run()
