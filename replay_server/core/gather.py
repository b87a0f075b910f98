"""Shapes the steps around each drawn slot into what a view promises."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from replay_client.data.arrays import Array, ranges
from replay_client.data.drawn import Label
from replay_client.data.steps import TERMINATED, TRUNCATED
from replay_client.views import Sequences, Transitions, View
from replay_server.core.episodes import WALK_CELLS, EpisodeStore
from replay_server.core.store import Store

Outputs = dict[Label, Array]

_SCANNED_PER_LINK = 200  # following one link costs a NumPy call, or as much as scanning so many
_ALWAYS_WALKED = 4096


def gather(store: Store, view: View | None, slots: Array) -> Outputs:
    if not isinstance(store, EpisodeStore):
        return _rows(store, "item", slots)
    if isinstance(view, Transitions):
        return _transitions(store, view, slots)
    if isinstance(view, Sequences):
        return _sequences(store, view, slots)
    return _episodes(store, slots)


def _transitions(store: EpisodeStore, view: Transitions, slots: Array) -> Outputs:
    powers = view.gamma ** np.arange(view.n_step + 1)
    ahead = store.walk(store.after, slots, view.n_step)  # [n_step + 1, batch]
    # How many steps each takes, fewer than n_step at an episode's end, and an index by that.
    taken: Array | int = 1
    each: Array | slice = slice(None)
    if view.n_step == 1:
        rewards = _rows(store, "reward", slots)
    else:
        taken, each = np.count_nonzero(ahead[:-1] > 0, axis=0), np.arange(len(slots))
        rewards = _rows(store, "reward", ahead[:-1])
        for label, rows in rewards.items():
            summed = np.einsum("t,tbr->br", powers[:-1], rows.view(np.float32))
            rewards[label] = summed.astype(np.float32).view(np.uint8)
    first, last = slots, ahead[taken, each]
    flags = _flags(store.endings(last))
    if view.frame_stack > 1:
        stacks = _stacks(_line(store, ahead, view.frame_stack - 1), view.frame_stack)
        first, last = stacks[:, 0], stacks[each, taken]
    return {
        **_observations(store, "obs", first),
        **_observations(store, "next_obs", last),  # while their neighbours are in the cache
        **_rows(store, "action", slots),
        **rewards,
        ("discount", None): ~flags["terminated", None] * powers.astype(np.float32)[taken],
        **flags,
        **_rows(store, "extras", slots),
    }


def _sequences(store: EpisodeStore, view: Sequences, slots: Array) -> Outputs:
    extra = view.frame_stack - 1
    line = _line(store, store.walk(store.after, slots, view.length), view.past + extra)
    seen = line[:, extra:]  # [batch, time + 1]
    steps = seen[:, :-1]
    mask = steps > 0
    first_real = steps[np.arange(len(slots)), mask.argmax(axis=1)]
    return {
        **_observations(store, "obs", _stacks(line, view.frame_stack) if extra else seen),
        **_rows(store, "action", steps),
        **_rows(store, "reward", steps),
        **_flags(store.endings(seen[:, 1:])),
        ("mask", None): mask,
        **_rows(store, "extras", first_real if view.extras == "first" else steps),
    }


def _episodes(store: EpisodeStore, slots: Array) -> Outputs:
    """End to end. The learner pads them, since the longest may be on another shard."""
    numbers = store.episode[slots]
    lengths = store.entries["length"][numbers]
    steps = _whole_episodes(store, slots, lengths)
    following = store.after[steps]
    return {
        **_observations(store, "obs", np.insert(steps, np.cumsum(lengths), -numbers)),
        **_rows(store, "action", steps),
        **_rows(store, "reward", steps),
        **_flags(store.endings(following)),
        **_rows(store, "extras", steps),
        ("length", None): lengths,
    }


def _whole_episodes(store: EpisodeStore, starts: Array, lengths: Array) -> Array:
    """The slots of these episodes, end to end."""
    ring = store.ring
    ends = np.cumsum(lengths)
    firsts = ends - lengths
    steps = (np.repeat(starts - firsts - 1, lengths) + np.arange(ends[-1])) % ring.slots + 1
    # That guess is right for an episode that was stored in one piece. The others are walked.
    newest = store.entries["newest"][store.episode[starts]]
    scattered = np.flatnonzero(steps[ends - 1] != newest)
    slots, places, left = starts[scattered], firsts[scattered], lengths[scattered]
    if len(slots) and left.max() > max(ring.slots // _SCANNED_PER_LINK, _ALWAYS_WALKED):
        steps[ranges(places, left)] = _scanned_episodes(store, store.episode[slots], left)
        slots = slots[:0]
    while len(slots):
        stride = min(int(left.max()), max(WALK_CELLS // len(slots), 1))
        path = store.walk(store.after, slots, stride)
        offsets = np.arange(stride)[:, None]
        steps[(places + offsets)[offsets < left]] = path[:-1][offsets < left]
        going = left > stride
        slots, places, left = path[-1, going], places[going] + stride, left[going] - stride
    result: Array = steps
    return result


def _scanned_episodes(store: EpisodeStore, numbers: Array, lengths: Array) -> Array:
    """The same by one pass over the ring, which is quicker than a very long walk."""
    slots = np.flatnonzero(np.isin(store.episode, numbers))
    slots = slots[np.lexsort((store.step[slots], store.episode[slots]))]
    in_order: Array = slots[ranges(store.episode[slots].searchsorted(numbers), lengths)]
    return in_order


def _line(store: EpisodeStore, ahead: Array, back: int) -> Array:
    """[batch, back + len(ahead)]: addresses in the order of time, 0 outside the episode."""
    behind = store.walk(store.before, ahead[0], back)
    return np.ascontiguousarray(np.concatenate([behind[:0:-1], ahead]).T)


def _stacks(line: Array, depth: int) -> Array:
    """[batch, time, depth]: the episode's first frame stands in for those before it."""
    start = (line != 0).argmax(axis=1)[:, None]
    filled = np.take_along_axis(line, np.maximum(np.arange(line.shape[1]), start), axis=1)
    stacks: Array = sliding_window_view(filled, depth, axis=1) * (line[:, depth - 1 :, None] != 0)
    return stacks


def _observations(store: EpisodeStore, name: str, addresses: Array) -> Outputs:
    return {(name, n): store.observations(n, addresses) for n in store.schema.numbers["obs"]}


def _rows(store: Store, part: str, slots: Array) -> Outputs:
    """Zeros where there is no step."""
    numbers = store.schema.numbers.get(part, ())
    return {(part, n): store.columns[n].take(slots, axis=0, mode="clip") for n in numbers}


def _flags(endings: Array) -> Outputs:
    return {
        ("terminated", None): endings & TERMINATED != 0,
        ("truncated", None): endings & TRUNCATED != 0,
    }
