"""A trial in a process of its own, under whichever interpreter has the contender's library."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.trial import Entry, Trial


class Worker:
    def __init__(self, entry: Entry, python: Sequence[str]) -> None:
        self._name = f"{entry.contender} on '{entry.workload.title}'"
        self._pipe, theirs = multiprocessing.Pipe()
        # The peers are talkative, so their output is shown only if they fail.
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*python, "-m", "benchmarks.worker", str(theirs.fileno())],
                cwd=Path(__file__).parents[1],
                env=os.environ | {"TMPDIR": self._scratch.name},
                pass_fds=[theirs.fileno()],
                stdout=log,
                stderr=log,
            )
        self._pipe.send(entry)

    def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of the trial."""
        try:
            self._pipe.send((method, arguments))
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.wait()
            raise RuntimeError(f"{self._name} failed:\n{self._log.read_text()[-4000:]}") from None

    def close(self) -> None:
        self._pipe.close()
        self._process.wait()
        self._scratch.cleanup()


def _serve(pipe: Connection) -> None:
    os.set_inheritable(pipe.fileno(), False)
    trial = Trial(pipe.recv())
    with trial.contender.resources, contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(trial, method)(*arguments))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
