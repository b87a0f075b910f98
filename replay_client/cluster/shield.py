"""Keeps Ctrl-C out of gRPC."""

import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from replay_client.cluster.patience import Patience

Result = TypeVar("Result")


def shielded(work: Callable[[], Result], patience: Patience) -> Result:
    """Does `work` off the main thread, which is the only one that signals interrupt.

    A KeyboardInterrupt inside gRPC's Python code can spoil its count of a channel's calls. Then
    nothing serves that channel any more, and even closing it waits for ever.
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
        threading.Thread(target=run, name="replay call", daemon=True).start()
        error = errors.get()
    except BaseException:
        patience.abandon()
        raise
    if error is None:
        return results[0]
    try:
        raise error
    finally:
        del error  # or it and its traceback would keep each other, and gRPC's calls, until exit
