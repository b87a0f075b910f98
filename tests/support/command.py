"""Running `replay-server` as a user does."""

import contextlib
import dataclasses
import os
import subprocess
import sys

from tests.support.waiting import PATIENCE

COMMAND = (sys.executable, "-m", "replay_server")


def environment(variables):
    inherited = {name: value for name, value in os.environ.items() if "REPLAY_" not in name}
    return inherited | {name: str(value) for name, value in variables.items()}


def run(*args, **variables):
    return subprocess.run(
        [*COMMAND, *map(str, args)],
        env=environment(variables),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def output(*args, **variables):
    """What a command that must succeed prints."""
    done = run(*args, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refusal(*args, **variables):
    """What a command that must fail says."""
    done = run(*args, **variables)
    assert done.returncode != 0, done.stdout
    assert "Traceback" not in done.stderr, done.stderr
    assert done.stderr.count("Error: ") == 1, done.stderr
    return done.stderr


@dataclasses.dataclass
class Serving:
    process: subprocess.Popen
    addresses: list[str]

    @property
    def address(self):
        return self.addresses[0]


@contextlib.contextmanager
def serving(*args, command=COMMAND, cwd=None, **variables):
    """Run `serve`, in a process group of its own as under a shell, until the block ends."""
    with subprocess.Popen(
        [*command, "serve", *map(str, args)],
        env=environment(variables),
        cwd=cwd,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            announcement = process.stdout.readline()
            assert announcement.startswith("Serving "), "the server did not start"
            yield Serving(process, announcement.split()[-1].split(","))
        finally:
            process.terminate()
