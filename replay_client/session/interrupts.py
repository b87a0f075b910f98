"""Keeps Ctrl-C out of work that must not stop halfway.

Python runs signal handlers on the main thread alone, so that thread hands such work to another
and waits. It waits on a `SimpleQueue`: a Ctrl-C can leave an `Event` or a `Condition` locked.
"""

import _thread
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from replay_client.session.deadline import Deadline

Result = TypeVar("Result")
# Seconds. Waits must wake by themselves, since a signal that lands on another thread ends none.
_WAKE_EVERY = 0.1


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class Notifier:
    """Wakes the threads that wait for a change. It takes no lock."""

    def __init__(self) -> None:
        self._waiters: set[queue.SimpleQueue[None]] = set()

    def notify(self) -> None:
        for waiter in self._waiters.copy():
            waiter.put(None)

    def wait(self, done: Callable[[], object], timeout: float) -> None:
        """Until the next `notify`, unless `done` is true already."""
        waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            self._waiters.add(waiter)
            if not done():
                waiter.get(timeout=timeout)
        except queue.Empty:
            pass
        finally:
            self._waiters.discard(waiter)


class Task(Generic[Result]):
    """Work that one thread does and another waits for."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work = work
        self._errors: list[BaseException] = []
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            self._result = self._work()
        except BaseException as error:
            self._errors.append(error)
        self._ended.put(None)

    def wait(self, timeout: float = _WAKE_EVERY) -> bool:
        """Whether the work ended in time."""
        with contextlib.suppress(queue.Empty):
            return self._ended.get(timeout=timeout) is None
        return False

    def result(self) -> Result:
        if self._errors:
            # Popped, or a cycle through the error's traceback would keep calls alive until exit.
            raise self._errors.pop()
        return self._result


def off_main_thread(work: Callable[[], Result], deadline: Deadline) -> Result:
    """Does `work` where no Ctrl-C can interrupt it, and waits for the result.

    A KeyboardInterrupt inside gRPC's Python code can spoil its count of a channel's calls. Then
    nothing serves that channel any more, and even closing it waits for ever.

    The work outlives an interrupted caller, so it must stop once `deadline.abandoned` is set.
    """
    if not on_main_thread():
        return work()
    task = Task(work)
    try:
        if not start_thread(task.run):
            task.run()
        while not task.wait():
            pass
    except BaseException:
        deadline.abandoned = True
        raise
    return task.result()


def start_thread(run: Callable[[], object]) -> bool:
    """Whether it started: Python 3.12.0 to 3.12.2 start no thread once the program has ended."""
    try:
        _thread.start_new_thread(run, ())  # `Thread.start` waits on an Event
    except RuntimeError:
        return False
    return True
