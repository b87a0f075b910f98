"""Follows the links between steps, for many steps at once.

`links[slot]` is an address. Negative ones are followed as 0, so a path goes through its episode's
last observation and then stays at 0.
"""

import numpy as np

from replay_common.arrays import Array

_WALK_CELLS = 1 << 18  # the most in one walk, where paths may differ much in length


def walk(links: Array, slots: Array, steps: int) -> Array:
    """[steps + 1, slots]: `slots`, then where each of `steps` links leads."""
    path = np.zeros((steps + 1, len(slots)), np.int32)
    path[0] = slots
    for step in range(steps):
        links.take(path[step], out=path[step + 1], mode="clip")
        if step % 16 == 15 and not path[step + 1].any():  # now and then, see if all have ended
            break
    return path


def reach(links: Array, slots: Array, steps: int) -> Array:
    """The slots among the addresses that `walk` would give, in memory that grows with them."""
    found = []
    while len(slots):
        stride = min(steps, max(_WALK_CELLS // len(slots), 1))
        path = walk(links, slots, stride)
        steps -= stride
        kept = path[:-1] if steps else path
        found.append(kept[kept > 0])
        slots = path[-1, path[-1] > 0] if steps else slots[:0]
    return np.concatenate([slots, *found])


def fill(result: Array, places: Array, links: Array, slots: Array, lengths: Array) -> None:
    """Writes the path of each slot, of its own length, into `result` from its place on."""
    while len(slots):
        stride = min(int(lengths.max()), max(_WALK_CELLS // len(slots), 1))
        path, offsets = walk(links, slots, stride), np.arange(stride)[:, None]
        result[(places + offsets)[offsets < lengths]] = path[:-1][offsets < lengths]
        going = lengths > stride
        slots, places, lengths = path[-1, going], places[going] + stride, lengths[going] - stride


def ends(links: Array, slots: Array, lengths: Array) -> Array:
    """Where each slot's own number of links leads."""
    found, going = slots.copy(), np.arange(len(slots))
    while len(going):
        stride = min(int(lengths.max()), max(_WALK_CELLS // len(going), 1))
        path = walk(links, found[going], stride)
        found[going] = path[np.minimum(lengths, stride), np.arange(len(going))]
        going, lengths = going[lengths > stride], lengths[lengths > stride] - stride
    return found
