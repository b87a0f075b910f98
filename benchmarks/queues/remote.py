"""A queue's trial in a process of its own, under the interpreter that has its library."""

import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from benchmarks.queues.cargo import Cargo
from benchmarks.queues.carrier import Trial


@contextmanager
def remote_trial(name: str, cargo: Cargo, python: Sequence[str]) -> Iterator[Callable[..., Any]]:
    """Yields a function that calls the trial's methods by name."""
    pipe, theirs = Pipe()
    command = [*python, "-m", __name__, name, str(theirs.fileno())]
    # The peers are talkative, so their output is shown only if they fail.
    with tempfile.TemporaryFile("w+") as log:
        with theirs:
            process = subprocess.Popen(
                command,
                cwd=Path(__file__).parents[2],
                pass_fds=[theirs.fileno()],
                stdout=log,
                stderr=log,
            )

        def call(method: str, *arguments: object) -> Any:
            try:
                pipe.send((method, arguments))
                return pipe.recv()
            except (EOFError, ConnectionError):
                process.wait()
                log.seek(0)
                raise RuntimeError(f"{name} failed:\n{log.read()[-4000:]}") from None

        with process, pipe:
            pipe.send(cargo)
            yield call


def _serve(name: str, pipe: Connection) -> None:
    cargo, queue = pipe.recv(), pkgutil.resolve_name(f"benchmarks.queues.{name}:Queue")
    with ExitStack() as resources, suppress(EOFError):
        trial = Trial(cargo, queue(cargo, resources))
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(trial, method)(*arguments))


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
