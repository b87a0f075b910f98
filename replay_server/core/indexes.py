"""Which steps each view can draw, kept up to date as steps come and go."""

import functools
from typing import NamedTuple

import numpy as np

from replay_client.data.arrays import Array
from replay_client.views import Episodes, Sequences, Transitions, View
from replay_server.core.episodes import EpisodeStore
from replay_server.core.ring import Ring
from replay_server.core.store import Store
from replay_server.core.sum_tree import SumTree

MAX_INDEXES = 8
INDEX_BYTES = 1.55  # for each step: a flag, and the tree above it
_SCAN_SLICE = 1 << 17
_IDLE_LINKS = 1 << 20  # a few seconds of work, after which an index that nobody uses is dropped


class Window(NamedTuple):
    """What a view needs around a drawn step. Views that need the same share an index."""

    back: int = 0  # earlier steps, as far as the episode has them
    ahead: int = 1  # steps from the drawn one on
    inside: bool = False  # `ahead` steps must exist; otherwise the episode's end will do
    earliest: int = 0  # the lowest step number
    period: int = 1
    whole: bool = False  # only the first steps of finished episodes, all equally likely

    @classmethod
    @functools.lru_cache(maxsize=64)
    def of(cls, view: View | None) -> "Window":
        match view:
            case Transitions():
                return cls(back=view.frame_stack - 1, ahead=view.n_step)
            case Sequences():
                back = view.past + view.frame_stack - 1
                earliest = 0 if view.pad else view.past
                return cls(back, view.length, not view.pad, earliest, view.period)
            case Episodes():
                return cls(whole=True)
        return cls()

    def admits(self, store: EpisodeStore, slots: Array) -> Array:
        episode = store.episode[slots]
        admitted: Array = episode != 0
        step, entries = store.step[slots], store.entries
        finished = entries["ending"][episode] != 0
        if self.whole:
            admitted &= (step == 0) & finished
            return admitted
        arrived = step + self.ahead <= entries["length"][episode]
        admitted &= arrived if self.inside else arrived | finished
        admitted &= np.maximum(step - self.back, 0) >= entries["first"][episode]
        admitted &= (step >= self.earliest) & (step % self.period == 0)
        return admitted


_ANY_STEP = Window()


class _EveryStep:
    """Stands in for a tree where each step that is held weighs 1."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def touch(self, leaves: Array) -> None:
        pass

    @property
    def total(self) -> float:
        return len(self._ring)

    def find(self, targets: Array) -> Array:
        ring = self._ring
        first = ring.tail % ring.slots
        wrapped = max(first + len(ring) - ring.slots, 0)  # held in the lowest slots
        ranks = np.minimum(targets.astype(np.int64), len(ring) - 1)
        slots: Array = ranks + 1
        if first > wrapped:
            slots += (ranks >= wrapped) * (first - wrapped)
        return slots


class Index:
    def __init__(self, window: Window, store: Store, masses: Array | None) -> None:
        self._window, self._store, ring = window, store, store.ring
        self.masses = None if window.whole else masses
        # The commonest window admits every step, and an empty slot's mass is 0: it needs no flags.
        self._drawable = None if window == _ANY_STEP else np.zeros(ring.rows, bool)
        is_even = self._drawable is None and self.masses is None
        self.tree = _EveryStep(ring) if is_even else SumTree(self._drawable, self.masses)
        # Later steps are judged as they arrive.
        self._scanned, self._scan_end = ring.head if is_even else ring.tail, ring.head
        self.idle_links = 0  # followed for its upkeep since its last use

    @property
    def ready(self) -> bool:
        return self._scanned >= self._scan_end

    def scan_on(self) -> None:
        ring = self._store.ring
        start = max(self._scanned, ring.tail)
        self._scanned = min(start + _SCAN_SLICE, self._scan_end)
        self.judge(ring.slots_between(start, self._scanned))

    def judge(self, slots: Array) -> None:
        if self._drawable is not None and isinstance(self._store, EpisodeStore):
            self._drawable[slots] = self._window.admits(self._store, slots)
        self.tree.touch(slots)

    def clear(self, slots: Array) -> None:
        if self._drawable is not None:
            self._drawable[slots] = False
        self.tree.touch(slots)

    def judge_near(self, store: EpisodeStore, starts: Array, ends: Array) -> None:
        """The steps whose windows reach these first and last steps of episodes."""
        window = self._window
        near = []
        if window.back and len(starts):
            near.append(store.reach(store.after, starts, window.back - 1))
            self.idle_links += min(
                window.back, store.entries["length"][store.episode[starts]].max()
            )
        if window.ahead > 1 and len(ends):
            near.append(store.reach(store.before, ends, window.ahead - 2))
            self.idle_links += min(window.ahead, store.step[ends].max())
        if window.whole:
            near.append(store.entries["oldest"][store.episode[ends]])
        if near:
            slots = np.concatenate(near).astype(np.int64)
            self.judge(slots[slots > 0])


class Indexes:
    """One index for each window in use. Past MAX_INDEXES, the one unused for longest goes."""

    def __init__(self, store: Store, masses: Array | None) -> None:
        self._store, self._masses = store, masses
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
            index = self._building = Index(window, self._store, self._masses)
        if index is not None:
            self._by_window[window], index.idle_links = index, 0
        if self._building is not None and (index is None or index is self._building):
            self._building.scan_on()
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
        for index in self._by_window.values():
            if index.masses is not None:
                index.tree.touch(slots)

    def follow_episodes(self) -> None:
        store = self._store
        if not isinstance(store, EpisodeStore):
            return
        if any(window != _ANY_STEP for window in self._by_window):
            starts, ends = (_held(each) for each in (store.changed_starts, store.changed_ends))
            for window, index in list(self._by_window.items()):
                index.judge_near(store, starts, ends)
                if index.idle_links > _IDLE_LINKS and index is not self._building:
                    del self._by_window[window]
        store.changed_starts, store.changed_ends = [], []


def _held(parts: list[Array]) -> Array:
    slots = np.concatenate([np.zeros(0, np.int32), *parts])
    held: Array = slots[slots > 0]
    return held
