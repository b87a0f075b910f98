"""Indexes: the steps that can be drawn with each window, kept up to date as steps come and go."""

import numpy as np

from replay_common.arrays import Array
from replay_common.views.view import Window
from replay_server.core.select.selector import Selector, Urn
from replay_server.core.select.sum_tree import SumTree
from replay_server.core.store import links
from replay_server.core.store.episodes import EpisodeStore
from replay_server.core.store.ring import Ring
from replay_server.core.store.store import Store

MAX_INDEXES = 8
INDEX_BYTES = 1.55  # for each step: a flag, and the tree above it
_SCAN_SLICE = 1 << 17
_IDLE_LINKS = 1 << 20  # a few seconds of work, after which an index that nobody uses is dropped
_ANY_STEP = Window()


class Index:
    """For the commonest window, with which every step that is held can be drawn."""

    def __init__(self, ring: Ring, urn: Urn) -> None:
        self._ring, self.urn = ring, urn
        # The steps that are held now are scanned in slices. Later ones are judged as they arrive.
        self._scanned, self._scan_end = ring.tail, ring.head
        self.idle_links = 0  # followed for its upkeep since its last use

    @property
    def ready(self) -> bool:
        return self._scanned >= self._scan_end

    def scan_slice(self) -> None:
        start = max(self._scanned, self._ring.tail)
        self._scanned = min(start + _SCAN_SLICE, self._scan_end)
        self.judge(self._ring.slots_between(start, self._scanned))

    def judge(self, slots: Array) -> None:
        self.urn.touch(slots)

    def clear(self, slots: Array) -> None:
        self.urn.touch(slots)

    def judge_near(self, starts: Array, ends: Array) -> None:
        """Judges the steps whose windows reach these first and last steps of episodes."""

    def draw(self, rng: np.random.Generator, count: int, distinct: bool) -> tuple[Array, Array]:
        """Slots, and the chance of each."""
        total = self.urn.total
        if distinct:  # only where every step weighs 1, so the middle of each is a point
            points = rng.choice(int(total), count, replace=False) + 0.5
        else:
            points = rng.random(count) * total
        slots = self.urn.draw(points, rng)
        return slots, self.urn.masses(slots) / total


class WindowIndex(Index):
    """For any other window. It keeps a flag for each slot."""

    def __init__(self, window: Window, store: EpisodeStore, selector: Selector) -> None:
        self._window, self._store = window, store
        self._drawable = flags = np.zeros(store.ring.rows, bool)
        super().__init__(store.ring, SumTree(flags, None) if window.whole else selector.urn(flags))

    def judge(self, slots: Array) -> None:
        window, entries = self._window, self._store.entries
        episode, step = self._store.episode[slots], self._store.step[slots]
        drawable, finished = episode != 0, entries["ending"][episode] != 0
        if window.whole:
            drawable &= (step == 0) & finished
        else:
            arrived = step + window.ahead <= entries["length"][episode]
            drawable &= arrived if window.inside else arrived | finished
            drawable &= np.maximum(step - window.back, 0) >= entries["first"][episode]
            drawable &= (step >= window.earliest) & (step % window.period == 0)
        self._drawable[slots] = drawable
        self.urn.touch(slots)

    def clear(self, slots: Array) -> None:
        self._drawable[slots] = False
        self.urn.touch(slots)

    def judge_near(self, starts: Array, ends: Array) -> None:
        window, store, near = self._window, self._store, []
        if window.back and len(starts):
            near.append(links.reach(store.after, starts, window.back - 1))
            self.idle_links += min(window.back, store.episode_lengths(starts).max())
        if window.ahead > 1 and len(ends):
            near.append(links.reach(store.before, ends, window.ahead - 2))
            self.idle_links += min(window.ahead, store.step[ends].max())
        if window.whole:
            near.append(store.entries["oldest"][store.episode[ends]])
        if near:
            self.judge(_without_padding(near).astype(np.int64))


class Indexes:
    """One index for each window in use. Past MAX_INDEXES, the one unused for longest goes."""

    def __init__(self, store: Store, selector: Selector) -> None:
        self._store, self._selector = store, selector
        self._by_window: dict[Window, Index] = {}
        self._building: Index | None = None

    def __len__(self) -> int:
        return len(self._by_window)

    def get(self, window: Window) -> Index | None:
        """The window's index, or None after one slice of the work of building it: ask again."""
        index = self._by_window.pop(window, None)
        if index is None and self._building is None:  # one at a time, so that each gets finished
            if len(self._by_window) == MAX_INDEXES:
                del self._by_window[next(iter(self._by_window))]
            index = self._building = self._new_index(window)
        if index is not None:
            self._by_window[window], index.idle_links = index, 0
        if self._building is not None and (index is None or index is self._building):
            self._building.scan_slice()
            if self._building.ready:
                self._building = None
        return index if index is not None and index.ready else None

    def added(self, slots: Array) -> None:
        for index in self._by_window.values():
            index.judge(slots)
        self.follow_episodes()

    def evicted(self, slots: Array) -> None:
        for index in self._by_window.values():
            index.clear(slots)
        self.follow_episodes()

    def reweighed(self, slots: Array) -> None:
        if len(slots):
            for index in self._by_window.values():
                index.urn.touch(slots)

    def follow_episodes(self) -> None:
        """Call this after episodes have grown, ended or lost their oldest steps."""
        store = self._store
        if any(window != _ANY_STEP for window in self._by_window):
            starts, ends = map(_without_padding, (store.changed_starts, store.changed_ends))
            for window, index in list(self._by_window.items()):
                index.judge_near(starts, ends)
                if index.idle_links > _IDLE_LINKS and index is not self._building:
                    del self._by_window[window]
        store.changed_starts, store.changed_ends = [], []

    def _new_index(self, window: Window) -> Index:
        if window == _ANY_STEP:
            return Index(self._store.ring, self._selector.urn(None))
        assert isinstance(self._store, EpisodeStore)  # plain items have no other window
        return WindowIndex(window, self._store, self._selector)


def _without_padding(parts: list[Array]) -> Array:
    slots = np.concatenate([np.zeros(0, np.int32), *parts])
    held: Array = slots[slots > 0]
    return held
