"""A real limit on memory, past which the kernel kills. It counts the page cache too."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

_PATIENCE = 60.0  # seconds, for the members to end


@contextlib.contextmanager
def memory_cap(size: int) -> Iterator[Path]:
    """Makes a control group inside this process's own, and gives the file of its members.

    Raises OSError where this user can't.
    """
    lines = Path("/proc/self/cgroup").read_text().split()
    groups = {kind: path for _, kind, path in (line.split(":", 2) for line in lines)}
    if "memory" in groups:
        own, limit = Path("/sys/fs/cgroup/memory" + groups["memory"]), "memory.limit_in_bytes"
    else:
        own, limit = Path("/sys/fs/cgroup" + groups[""]), "memory.max"
    (folder := own / f"replay-{os.getpid()}-{secrets.token_hex(4)}").mkdir()
    members = folder / "cgroup.procs"
    try:
        (folder / limit).write_text(str(size))
        yield members
    finally:
        deadline = time.monotonic() + _PATIENCE
        while members.read_text() and time.monotonic() < deadline:
            time.sleep(0.01)
        folder.rmdir()
