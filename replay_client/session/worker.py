"""A client's background thread, which builds and sends requests where no signal interrupts."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable

from replay_client.session.interrupts import Result, Task, on_main_thread
from replay_common.errors import ReplayError

_LINGER = 0.04  # seconds that small writes wait for more to join them
LONGEST_TICK = 2.0  # seconds, when no tick is asked for: an interrupt may skip a `wake`


class Worker:
    """Runs jobs one at a time, so state that only jobs change needs no lock of its own.

    The main thread hands its jobs to the worker's thread. Other threads run their own.
    `tick` sends what has waited long enough, and returns whether some is still waiting.
    """

    def __init__(self, tick: Callable[[], bool], report: Callable[[ReplayError], None]) -> None:
        self._tick, self._report = tick, report
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._tick_at = time.monotonic() + LONGEST_TICK
        self._stopping = self._stopped = False
        threading.Thread(target=self._serve, name="replay worker", daemon=True).start()

    def run(self, job: Callable[[], Result]) -> Result:
        """Waits for the job's result. The job goes on if the wait is interrupted."""
        if on_main_thread():
            task = Task(job)
            self.post(task.run)
            while not self._stopped:
                if task.wait():
                    return task.result()
            if task.wait(0):
                return task.result()
        with self._lock:
            return job()

    def start(self, job: Callable[[], object]) -> None:
        """Like `run`, but saves the main thread the wait."""
        if on_main_thread():
            self.post(job)
        else:
            self.run(job)

    def post(self, job: Callable[[], object]) -> None:
        """Takes no lock, so a finalizer may call it."""
        self._jobs.put(job)

    def wake(self) -> None:
        """Asks for a tick soon."""
        if self._tick_at > time.monotonic() + _LINGER:  # or one is due, and has yet to begin
            self.post(self._tick_soon)

    def stop(self) -> None:
        self._stopping = True
        self.post(lambda: None)

    def _tick_soon(self) -> None:
        self._tick_at = min(self._tick_at, time.monotonic() + _LINGER)

    def _tick_now(self) -> None:
        self._tick_at = time.monotonic() + LONGEST_TICK
        if self._tick():
            self._tick_soon()

    def _serve(self) -> None:
        while not self._stopping:
            job: Callable[[], object] = self._tick_now
            if (rest := self._tick_at - time.monotonic()) > 0:
                with contextlib.suppress(queue.Empty):
                    job = self._jobs.get(timeout=rest)
            try:
                with self._lock:
                    job()
            except Exception as error:  # such as a MemoryError, with no caller to raise it to
                self._report(ReplayError(f"what was written earlier could not be sent: {error!r}"))
        self._stopped = True
