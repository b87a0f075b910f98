"""Indexes: the steps that can be drawn with each window.

An index catches up with the table when it is drawn from. So it costs an insert next to nothing,
however long its window is, and a draw about as much as following that window once more.
"""

from typing import NamedTuple

import numpy as np

from replay_common.arrays import Array
from replay_common.views.view import Window
from replay_server.core.select.selector import Selector, Urn, WholeUrn
from replay_server.core.select.sum_tree import SumTree
from replay_server.core.store import links
from replay_server.core.store.episodes import EpisodeStore
from replay_server.core.store.ring import Ring
from replay_server.core.store.store import Store

MAX_INDEXES = 8
INDEX_BYTES = 1.55  # for each step: a flag, and the tree above it
_SCAN_SLICE = 1 << 17
_MOST_NOTES = 256  # arrays of slots that an index keeps, before it drops the slots that are gone
_ANY_STEP = Window()


def draw_slots(
    urn: Urn, rng: np.random.Generator, count: int, distinct: bool
) -> tuple[Array, Array]:
    """Slots, and the chance of each."""
    total = urn.total
    if not distinct:
        slots, masses = urn.draw(rng, count)
        return slots, masses / total
    # Only where every step weighs 1, so the middle of each is a point.
    slots = urn.slots_at(rng.choice(int(total), count, replace=False) + 0.5, rng)
    return slots, urn.masses(slots) / total


class _Pass(NamedTuple):
    """An index catches up with the table as it stood, and then with what has changed meanwhile.

    Each such pass has slices twice as large as the last, so that no stream of inserts outruns it.
    """

    first_new: int  # the steps before this position were judged in earlier passes
    tail: int
    head: int
    slice_size: int


class Index:
    """For the commonest window, with which every step that is held can be drawn."""

    def __init__(self, ring: Ring, urn: WholeUrn) -> None:
        self._ring, self.urn = ring, urn
        self._start = self._stop = ring.tail  # the positions that it has judged as held
        self._pass = _Pass(0, 0, 0, 0)
        self._is_chasing = False  # its last slice left it behind the table

    @property
    def ready(self) -> bool:
        return self._start == self._ring.tail and self._stop == self._ring.head

    def scan_slice(self) -> None:
        """Does one slice of the work of catching up."""
        ring = self._ring
        if self._start >= self._pass.tail and self._stop >= self._pass.head:
            size = 2 * self._pass.slice_size if self._is_chasing else _SCAN_SLICE
            self._pass = _Pass(self._stop, ring.tail, ring.head, size)
        # The slots of earlier positions have been used again, and are judged for that use.
        start = max(self._start, ring.head - ring.slots)
        self._start = min(start + self._pass.slice_size, ring.tail)
        if start < self._start:
            self._judge(ring.slots_between(start, self._start))
        start = max(self._stop, ring.tail)
        self._stop = max(min(start + self._pass.slice_size, self._pass.head), start)
        self._judge_new(ring.slots_between(start, self._stop))
        self._is_chasing = not self.ready

    def note(self, new_starts: list[Array], truncated_ends: list[Array]) -> None:
        """`Store` explains these."""

    def _judge(self, slots: Array) -> None:
        if len(slots):
            self.urn.touch(slots)

    def _judge_new(self, slots: Array) -> None:
        self._judge(slots)


class IndexWithHoles(Index):
    """For the same window, once steps have been deleted. It keeps a flag for each slot."""

    def __init__(self, store: Store, selector: Selector) -> None:
        self._deleted, self._drawable = store.deleted, np.zeros(store.ring.rows, bool)
        super().__init__(store.ring, selector.urn(self._drawable))

    def _judge(self, slots: Array) -> None:
        held = self._ring.holds(self._ring.position_of(slots))
        self._drawable[slots] = held & ~self._deleted.flags[slots]
        super()._judge(slots)


class WindowIndex(Index):
    """For any other window. It keeps a flag for each slot."""

    def __init__(self, window: Window, store: EpisodeStore, selector: Selector) -> None:
        self._window, self._store = window, store
        self._drawable = flags = np.zeros(store.ring.rows, bool)
        self._starts: list[Array] = []
        self._ends: list[Array] = []
        super().__init__(store.ring, SumTree(flags, None) if window.whole else selector.urn(flags))

    @property
    def ready(self) -> bool:
        return super().ready and not self._starts and not self._ends

    def note(self, new_starts: list[Array], truncated_ends: list[Array]) -> None:
        self._starts += new_starts if self._window.back else []
        self._ends += truncated_ends
        if len(self._starts) + len(self._ends) > _MOST_NOTES:
            self._starts, self._ends = ([np.unique(each)] for each in self._noted())

    def _noted(self) -> tuple[Array, Array]:
        """Those that are still an episode's first or last, unless a scan is yet to find them."""
        store, position_of = self._store, self._ring.position_of
        starts, ends = (_held(each, store) for each in (self._starts, self._ends))
        starts = starts[(store.before[starts] == 0) & (position_of(starts) < self._stop)]
        return starts, ends[(store.after[ends] < 0) & (position_of(ends) < self._pass.head)]

    def _judge_new(self, slots: Array) -> None:
        """Also the earlier steps whose windows reach these, or reach a start or end that is new."""
        window, store, near = self._window, self._store, [slots]
        starts, ends = self._noted() if self._starts or self._ends else (slots[:0], slots[:0])
        self._starts, self._ends = [], []
        if window.ahead > 1 or window.whole or window.finished:
            earlier = store.before[slots]
            earlier = earlier[earlier > 0].astype(np.int64)
            ends = np.append(ends, earlier[self._ring.position_of(earlier) < self._pass.first_new])
        if len(starts):
            near.append(links.reach(store.after, starts, window.back - 1))
        if window.whole:
            near.append(store.entries["oldest"][store.episode[ends]])
        elif window.finished:
            if len(ends := ends[store.entries["ending"][store.episode[ends]] != 0]):
                near.append(store.steps_until(ends))
        elif window.ahead > 1 and len(ends):
            near.append(links.reach(store.before, ends, window.ahead - 2))
        self._judge(_held(near, store))

    def _judge(self, slots: Array) -> None:
        window, entries = self._window, self._store.entries
        episode, step = self._store.episode[slots], self._store.step[slots]
        drawable, finished = episode != 0, entries["ending"][episode] != 0
        if self._store.deleted:
            drawable &= ~self._store.deleted.flags[slots]
        if window.whole:
            drawable &= (step == 0) & finished
        else:
            arrived = step + window.ahead <= entries["length"][episode]
            drawable &= arrived if window.inside else arrived | finished
            drawable &= np.maximum(step - window.back, 0) >= entries["first"][episode]
            drawable &= (step >= window.earliest) & (step % window.period == 0)
        self._drawable[slots] = drawable & finished if window.finished else drawable
        super()._judge(slots)


class Indexes:
    """One index for each window in use. Past MAX_INDEXES, the one unused for longest goes.

    They follow inserts, evictions and updates. After any other change, make new ones.
    """

    def __init__(self, store: Store, selector: Selector) -> None:
        self._store, self._selector = store, selector
        self._by_window: dict[Window, Index] = {}
        self._building: Index | None = None
        store.new_starts, store.truncated_ends = [], []

    def __len__(self) -> int:
        return len(self._by_window)

    def get(self, window: Window) -> Index | None:
        """The window's index, or None after one slice of the work of catching up: ask again."""
        self.follow_episodes()
        index = self._by_window.pop(window, None)
        if index is None and self._building is None:  # one at a time, so that each gets finished
            if len(self._by_window) == MAX_INDEXES:
                del self._by_window[next(iter(self._by_window))]
            index = self._building = self._new_index(window)
        if index is not None:
            self._by_window[window] = index
        if (behind := index or self._building) and not behind.ready:
            behind.scan_slice()
        if self._building is not None and self._building.ready:
            self._building = None
        return index if index is not None and index.ready else None

    def reweighed(self, slots: Array) -> None:
        if len(slots):
            for index in self._by_window.values():
                index.urn.touch(slots)

    def follow_episodes(self) -> None:
        """Call this after episodes were truncated, or have lost their oldest steps."""
        store = self._store
        if store.new_starts or store.truncated_ends:
            for index in self._by_window.values():
                index.note(store.new_starts, store.truncated_ends)
            store.new_starts, store.truncated_ends = [], []

    def _new_index(self, window: Window) -> Index:
        if window == _ANY_STEP and self._store.deleted:
            return IndexWithHoles(self._store, self._selector)
        if window == _ANY_STEP:
            return Index(self._store.ring, self._selector.urn(None))
        assert isinstance(self._store, EpisodeStore)  # plain items have no other window
        return WindowIndex(window, self._store, self._selector)


def _held(parts: list[Array], store: EpisodeStore) -> Array:
    slots = np.concatenate([np.zeros(0, np.int64), *parts])
    held: Array = slots[store.episode[slots] != 0]
    return held
