"""A real limit on memory, past which the kernel kills."""

import contextlib
import os
from pathlib import Path

import pytest

from tests.support.waiting import eventually


@contextlib.contextmanager
def memory_cap(size):
    """Makes a control group inside this process's own, and gives the file of its members."""
    groups = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().split())
    if "memory" in groups:
        own, limit = Path("/sys/fs/cgroup/memory" + groups["memory"]), "memory.limit_in_bytes"
    else:
        own, limit = Path("/sys/fs/cgroup" + groups[""]), "memory.max"
    folder = own / f"replay-test-{os.getpid()}"
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir()
            stack.callback(_remove, folder)
            (folder / limit).write_text(str(size))
        except OSError as error:
            pytest.skip(f"this user can't limit a control group's memory: {error}")
        yield folder / "cgroup.procs"


def _remove(folder):
    eventually(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()
