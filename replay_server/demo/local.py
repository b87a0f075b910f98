"""The whole demo on one machine: the processes that docker/compose.yaml puts in containers."""

import contextlib
import os
import signal
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

from replay_client import ReplayError
from replay_server import Server, Table
from replay_server.demo import ENVIRONMENT

TABLES_FILE = Path(__file__).with_name("tables.toml")
# For matrices this small, more threads would only take the cores from the other processes.
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


def run(actors: int, seed: int, seconds: int, steps: int | None) -> None:
    """Returns when the learner has ended. No process outlives this call, however it ends."""
    print(f"Ape-X DQN on {ENVIRONMENT}. Actor processes: {actors}. Seed: {seed}.", flush=True)
    options = tomllib.loads(TABLES_FILE.read_text(encoding="utf-8"))["tables"]
    tables = [Table(name, **each) for name, each in options.items()]
    with Server(tables, shards=2, seed=seed) as server, contextlib.ExitStack() as stack:
        print(f"Two shards serve at {','.join(server.addresses)}.", flush=True)
        players = [
            stack.enter_context(_running("actor", server, seed=seed * actors + number))
            for number in range(1, actors + 1)
        ]
        learner = stack.enter_context(
            _running("learner", server, seed=seed, seconds=seconds, steps=steps)
        )
        while learner.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                learner.wait(timeout=0.5)
            for name, process in [("the learner", learner), *(("an actor", p) for p in players)]:
                if process.poll():
                    raise ReplayError(f"{name} ended with status {process.returncode}")


@contextlib.contextmanager
def _running(
    module: str, server: Server, **options: int | None
) -> Iterator[subprocess.Popen[bytes]]:
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    # Variables that are set for a real server would point the clients away from this one.
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("REPLAY_")
    }
    # The child inherits the mask. So Ctrl-C reaches only this process, which ends all in order.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", f"replay_server.demo.{module}", *flags],
            env=inherited | _ONE_THREAD | {"REPLAY_ADDRESS": server.address},
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield process
    finally:
        # The learner must restore the terminal's cursor. An actor is killed, or it would try to
        # flush, and the replay ratio would hold it back for ever.
        process.send_signal(signal.SIGTERM if module == "learner" else signal.SIGKILL)
        process.wait()
