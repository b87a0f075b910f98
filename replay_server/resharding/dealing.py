"""Which new shard gets each step: as many for each, and at every age."""

import itertools

import numpy as np

from replay_common.arrays import Array

_MOST_HANDS = 2048  # in which the episodes are dealt, since each hand takes some Python
_MOVABLE = 8192  # the newest episodes, which may change shards to even out the totals


def shares(total: int, shards: int) -> Array:
    """As a table's capacity is shared out."""
    each: Array = total // shards + (np.arange(shards) < total % shards)
    return each


def deal_items(chunks: Array, dealt: int, shards: int) -> Array:
    """A shard for each item, oldest first, after `dealt` earlier ones. The shares are exact.

    Items with the same number in `chunks` stay together where they can, since every shard that
    has one of them keeps the whole chunk.
    """
    _, firsts, chunk_of = np.unique(chunks, return_index=True, return_inverse=True)
    turns = np.argsort(np.argsort(firsts))
    targets: Array = (dealt + turns[chunk_of]) % shards
    due = shares(dealt + len(chunks), shards) - shares(dealt, shards)
    surplus = np.bincount(targets, minlength=shards) - due
    spare = [np.flatnonzero(targets == each)[due[each] :] for each in np.flatnonzero(surplus > 0)]
    if spare:
        targets[np.concatenate(spare)] = np.repeat(np.arange(shards), np.maximum(-surplus, 0))
    return targets


def deal_episodes(lengths: Array, shards: int) -> Array:
    """A shard for each episode, oldest first."""
    targets = np.empty(len(lengths), np.int64)
    surplus = -shares(int(lengths.sum()), shards)
    size = shards * (len(lengths) // (shards * _MOST_HANDS) + 1)
    for start in range(0, len(lengths), size):
        # The longest of a hand goes to the shard that has least.
        hand = start + np.argsort(-lengths[start : start + size], kind="stable")
        targets[hand] = np.resize(np.argsort(surplus, kind="stable"), len(hand))
        np.add.at(surplus, targets[hand], lengths[hand])
    for _ in range(_MOVABLE):
        if not _even_out(lengths[-_MOVABLE:], targets[-_MOVABLE:], surplus):
            break
    return targets


def _even_out(lengths: Array, targets: Array, surplus: Array) -> bool:
    """Moves one episode or swaps two, if that brings any two shards nearer to their shares."""
    rising = np.argsort(surplus)
    over, under = rising[surplus[rising] > 0][::-1], rising[surplus[rising] < 0]
    for giver, taker in itertools.product(over, under):
        gap = surplus[giver] - surplus[taker]
        given, returned = np.flatnonzero(targets == giver), np.flatnonzero(targets == taker)
        if not len(given):
            continue
        returned = returned[np.argsort(lengths[returned])]
        offers = np.append(0, lengths[returned])  # the first is to give nothing back
        # For each episode that could be given: the offer that comes nearest to halving the gap.
        nearest = ((offers[:-1] + offers[1:]) / 2).searchsorted(lengths[given] - gap / 2)
        moved = lengths[given] - offers[nearest]
        misses = np.abs(2 * moved - gap)
        best = len(given) - 1 - misses[::-1].argmin()  # the newest of the best
        if misses[best] < gap:
            targets[given[best]] = taker
            if nearest[best]:
                targets[returned[nearest[best] - 1]] = giver
            surplus[[giver, taker]] += -moved[best], moved[best]
            return True
    return False
