"""Memory that a shard lends to a learner on its host, so that a batch is never sent.

The shard makes each buffer, seals it against shrinking, and never reads it. So nothing that a
client does can harm the shard. A buffer lives for as long as either side has it mapped.
"""

import fcntl
import itertools
import mmap
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replay_common.arrays import Rows
from replay_common.limits import MIB

_MOST_BYTES = 2048 * MIB
_MOST_BUFFERS, _MOST_IN_ONE_STREAM = 512, 64  # Each takes a descriptor on both sides.
_GROWTH = 1.25  # A buffer is so much larger than its first use, since sizes vary.


class Buffer(NamedTuple):
    number: int
    memory: Rows


class Allowance:
    """What all of a shard's streams may have in buffers. Past that, bytes go over the socket."""

    def __init__(self, spare: Callable[[], int]) -> None:
        self._spare, self.sizes = spare, dict[int, int]()
        self.numbers = itertools.count(1)

    def covers(self, size: int) -> bool:
        most = min(self._spare() // 4, _MOST_BYTES)
        return len(self.sizes) < _MOST_BUFFERS and sum(self.sizes.values()) + size <= most


class Lender:
    """One stream's buffers. The stream tells its client of those in `made` and `forgotten`."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._free: list[Buffer] = []
        self._lent: dict[int, Buffer] = {}
        self.made: dict[int, int] = {}  # descriptors, by number
        self.forgotten: list[int] = []

    @property
    def has_free(self) -> bool:
        return bool(self._free)

    def lend(self, size: int) -> Buffer | None:
        for at in reversed(range(len(self._free))):  # The last to come back may still be cached.
            if size <= len(self._free[at].memory) <= 2 * size:
                buffer = self._free.pop(at)
                break
        else:
            if not self._has_room(size):
                self.forget_free()
            if not self._has_room(size) or (made := self._make(size)) is None:
                return None
            buffer = made
        self._lent[buffer.number] = buffer
        return buffer

    def take_back(self, number: int) -> None:
        if buffer := self._lent.pop(number, None):
            self._free.append(buffer)

    def forget(self, number: int) -> None:
        if self._lent.pop(number, None):
            del self._allowance.sizes[number]

    def forget_free(self) -> None:
        for buffer in self._free:
            del self._allowance.sizes[buffer.number]
            self.forgotten.append(buffer.number)
        self._free = []

    def close_descriptors(self) -> None:
        while self.made:
            os.close(self.made.popitem()[1])

    def close(self) -> None:
        self.forget_free()
        self.close_descriptors()
        for number in list(self._lent):
            self.forget(number)

    def _has_room(self, size: int) -> bool:
        count = max(len(self._free) + len(self._lent), len(self.made))
        return count < _MOST_IN_ONE_STREAM and self._allowance.covers(int(size * _GROWTH))

    def _make(self, size: int) -> Buffer | None:
        size, descriptor = int(size * _GROWTH), -1
        try:
            descriptor = os.memfd_create("replay-batch", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            os.ftruncate(descriptor, size)
            seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
            memory = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        except OSError:
            if descriptor >= 0:
                os.close(descriptor)
            return None
        number = next(self._allowance.numbers) % (2**32 - 1) + 1
        self.made[number], self._allowance.sizes[number] = descriptor, size
        return Buffer(number, memory)
