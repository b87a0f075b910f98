"""Frame stacks, for any view that has them."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from replay_common.arrays import Array
from replay_common.views.view import Reader


def timeline(reader: Reader, ahead: Array, back: int) -> Array:
    """[batch, back + len(ahead)]: addresses in the order of time, 0 outside the episode."""
    behind = reader.behind(ahead[0], back)
    return np.ascontiguousarray(np.concatenate([behind[:0:-1], ahead]).T)


def stacks(line: Array, depth: int) -> Array:
    """[batch, time, depth] from a timeline. An episode's first frame stands in for earlier ones."""
    start = (line != 0).argmax(axis=1)[:, None]
    filled = np.take_along_axis(line, np.maximum(np.arange(line.shape[1]), start), axis=1)
    stacked: Array = sliding_window_view(filled, depth, axis=1) * (line[:, depth - 1 :, None] != 0)
    return stacked
