"""A real limit on memory, past which the kernel kills."""

import contextlib

import pytest

from benchmarks import cgroups


@contextlib.contextmanager
def memory_cap(size):
    """Gives the file of the group's members."""
    with contextlib.ExitStack() as stack:
        try:
            members = stack.enter_context(cgroups.memory_cap(size))
        except OSError as error:
            pytest.skip(f"this user can't limit a control group's memory: {error}")
        yield members
