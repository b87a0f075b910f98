"""Locks that create no file, since the source may be read-only."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from replay_common.errors import ReplayError


@contextlib.contextmanager
def holding(path: Path, *, shared: bool, refusal: str) -> Iterator[None]:
    """`path` is a file or a folder. `refusal` is the error if another process has the lock."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ReplayError(refusal) from None
        yield
    finally:
        os.close(descriptor)
