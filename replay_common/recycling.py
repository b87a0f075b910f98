"""Batches without page faults. Fresh memory can cost more than all the work of filling it."""

import collections
import math
import weakref

import numpy as np

from replay_common.arrays import Rows
from replay_common.limits import MIB

_SMALL = MIB
_SPARE_BYTES = 256 * MIB  # the most that is kept for reuse

_spares: collections.deque[Rows] = collections.deque(maxlen=16)


def recycled(shape: tuple[int, ...]) -> Rows:
    """Like `np.empty`, but a large array's memory is used again once nothing refers to it."""
    size = math.prod(shape)
    if not _SMALL <= size <= _SPARE_BYTES // 2:
        return np.empty(shape, np.uint8)
    block = _spare(size)
    # Through a memoryview, so that views and tensors hold on to `lent`, not to `block`.
    lent = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lent, _give_back, block).atexit = False
    return lent.reshape(shape)


def _spare(size: int) -> Rows:
    for _ in range(len(_spares)):
        try:
            block = _spares.popleft()
        except IndexError:  # another thread took it
            break
        if len(block) == size:
            return block
        _spares.append(block)
    return np.empty(size, np.uint8)


def _give_back(block: Rows) -> None:
    _spares.append(block)
    while sum(map(len, list(_spares))) > _SPARE_BYTES:
        _spares.popleft()
