"""One shard's part of a table: a store, its priorities and its indexes, kept in step."""

from collections.abc import Callable, Collection, Iterator

import numpy as np

from replay_client import limits
from replay_client.data.arrays import Array
from replay_client.data.drawn import Drawn
from replay_client.data.schema import Schema
from replay_client.data.spec import TableSpec
from replay_client.data.steps import LatePriorities, Steps
from replay_client.errors import InvalidInputError
from replay_client.views import Episodes, Sequences, Transitions, View
from replay_server.core.episodes import LINK_BYTES, EpisodeStore, Name
from replay_server.core.gather import gather
from replay_server.core.indexes import INDEX_BYTES, Index, Indexes
from replay_server.core.keys import Keys
from replay_server.core.memory import Heap
from replay_server.core.priorities import Priorities
from replay_server.core.ring import MAX_SLOTS, Ring
from replay_server.core.store import Store
from replay_server.core.sum_tree import SumTree
from replay_server.core.unfinished import Unfinished


def slots_for(schema: Schema, spec: TableSpec, shard: int, max_bytes: int) -> int:
    """As many as the capacity asks for, unless their fixed bytes alone would not fit."""
    fixed = INDEX_BYTES + 8 * (spec.kind == "prioritized") + LINK_BYTES * schema.episodic
    # Chunks come to at least a 64th of their rows or so. Without room for them the ring could
    # be far longer than it will ever be full.
    fixed += sum(8 + f.row_bytes / 64 if spec.chunked(f) else f.row_bytes for f in schema.fields)
    if fixed > max_bytes:
        raise InvalidInputError(
            f"one step of table {spec.name!r} takes {fixed:,.0f} bytes or more, but a shard's "
            f"share of max_bytes is {max_bytes:,}"
        )
    return min(spec.share(shard), int(max_bytes / fixed), MAX_SLOTS)


class TableShard:
    """The three kinds are presets: prioritized has masses, and episodic has `unfinished`."""

    def __init__(
        self,
        spec: TableSpec,
        schema: Schema,
        ring: Ring,
        keys: Keys,
        priorities: Priorities,
        rng: np.random.Generator,
    ) -> None:
        self.spec, self.schema, self.ring = spec, schema, ring
        self.keys, self.priorities, self._rng = keys, priorities, rng
        self.store = (EpisodeStore if schema.episodic else Store)(schema, spec, ring)
        self.masses = ring.column(np.float64) if spec.kind == "prioritized" else None
        self.unfinished = Unfinished(self.store) if spec.kind == "episodic" else None
        self.indexes = Indexes(self.store, self.masses)
        self._heap = Heap()

    @property
    def bytes(self) -> int:
        """With one index, so that the figure depends on the steps alone."""
        index = int(len(self.ring) * INDEX_BYTES)
        return self.store.bytes + index + (self.unfinished.bytes if self.unfinished else 0)

    @property
    def footprint(self) -> int:
        """With the index of every view in use. This is what the limits hold."""
        return self.bytes + int(len(self.ring) * INDEX_BYTES * max(len(self.indexes) - 1, 0))

    @property
    def claimed_bytes(self) -> int:
        """The part that no eviction can free."""
        return self.unfinished.claimed_bytes if self.unfinished else 0

    @property
    def episodes(self) -> int:
        """Those with a step in the ring, open or finished."""
        return len(self.store.entries) if isinstance(self.store, EpisodeStore) else 0

    @property
    def open_episodes(self) -> Collection[Name]:
        if self.unfinished:
            return self.unfinished.open.keys()
        return self.store.open.keys() if isinstance(self.store, EpisodeStore) else ()

    def insert(self, steps: Steps, refused: Collection[Name] = ()) -> None:
        if self.unfinished:
            self._enter(self.unfinished.add(steps, refused))
        else:
            self.append(steps)

    def cut(self, names: list[Name]) -> None:
        """Closes episodes as truncated."""
        if self.unfinished:
            self._enter(self.unfinished.cut(names))
        elif isinstance(self.store, EpisodeStore):
            self.store.cut(names)
            self.indexes.follow_episodes()

    def _enter(self, batches: Iterator[Steps]) -> None:
        for steps in batches:
            self.append(steps)
            self._note_heap()
        self._note_heap()

    def _note_heap(self) -> None:
        self._heap.note(self.store.pool.bytes + (self.unfinished.bytes if self.unfinished else 0))

    def append(self, steps: Steps) -> None:
        """Puts steps in the ring, evicting the oldest to make room."""
        ring = self.ring
        order = None if steps.stamps is None else np.argsort(steps.stamps, kind="stable")
        masses = None
        if self.masses is not None:
            given = steps.priorities
            given = given if given is None or order is None else given[order]
            masses = self.priorities.first_masses(given, steps.count)
        if steps.count > ring.slots:
            steps, order = self._skip(steps, order, steps.count - ring.slots)
        self.evict_to(ring.head + steps.count - ring.slots)
        if self.masses is not None and masses is not None:
            ring.write(self.masses, ring.head, masses[-steps.count :])
        self.indexes.added(self.store.append(steps, order))
        self.evict_to(ring.tail)

    def _skip(self, steps: Steps, order: Array | None, count: int) -> tuple[Steps, Array | None]:
        """Counts the first steps as inserted and evicted: the later ones would overwrite them."""
        self.skip_to(self.ring.head + count)
        kept = np.ones(steps.count, bool)
        kept[slice(count) if order is None else order[:count]] = False
        kept_obs, runs = kept, steps.runs
        if runs is not None:
            ends = np.cumsum(runs["length"])
            left = np.add.reduceat(kept.astype(np.int64), ends - runs["length"])
            kept_obs = np.insert(kept, ends, left > 0)
            runs = runs.copy()
            runs["start"] += runs["length"] - left
            runs["length"] = left
            runs = runs[left > 0]
        obs, rest = steps.obs, steps.rest
        self.store.release(Steps(count, [o[~kept_obs] for o in obs], [r[~kept] for r in rest]))
        later = Steps(
            steps.count - count, [o[kept_obs] for o in obs], [r[kept] for r in rest], runs
        )
        return later, None if order is None else (np.cumsum(kept) - 1)[order[count:]]

    def skip_to(self, position: int) -> None:
        """Evicts everything, and goes on from `position`."""
        self.evict_to(self.ring.head)
        self.ring.head = self.ring.tail = position

    def evict_to(self, position: int) -> None:
        """Evicts all before `position`, and in an episodic table the rest of that episode."""
        ring, store = self.ring, self.store
        position = min(max(position, ring.tail), ring.head)
        if self.unfinished and isinstance(store, EpisodeStore):
            position += store.rest_of_episode(position)
        if position > ring.tail:
            slots = ring.slots_between(ring.tail, position)
            store.evict(len(slots))
            if self.masses is not None:
                self.masses[slots] = 0
            self.indexes.evicted(slots)

    def trim(self, max_bytes: int) -> bool:
        """Evicts until the table fits. Whether any step went.

        The newest step or episode stays even if it doesn't fit, unless open episodes need its room.
        """
        ring, store = self.ring, self.store
        tail, spared = ring.tail, 1
        if self.unfinished and isinstance(store, EpisodeStore) and len(ring):
            newest = 1 + int(store.step[(ring.head - 1) % ring.slots + 1])
            spared = 0 if self.unfinished.open else newest
        while (held := self.footprint) > max_bytes and len(ring) > spared:
            excess = len(ring) * (held - max_bytes) // held + 1
            self.evict_to(min(ring.tail + excess, ring.head - spared))
        self.release_memory()
        return ring.tail > tail

    def release_memory(self) -> None:
        """Gives the room of evicted steps back to the system."""
        self.ring.release_unused()
        self._note_heap()

    def update(self, keys: Array, priorities: Array) -> int:
        """Returns how many of the keys are not held."""
        return self.reweigh(self.keys.positions(keys), priorities)

    def settle(self, writer: int, late: LatePriorities, steps: Steps | None) -> None:
        """Applies late priorities. `steps` came with them, and were the last to be inserted."""
        stamps = None if steps is None else steps.stamps
        stamps = late.stamps[:0] if stamps is None else np.sort(stamps)
        self.reweigh(*self.priorities.settle(writer, late, stamps, self.ring))

    def reweigh(self, positions: Array, priorities: Array) -> int:
        held = (positions >= self.ring.tail) & (positions < self.ring.head)
        stale = len(held) - int(np.count_nonzero(held))
        if self.masses is not None:
            if stale:
                positions, priorities = positions[held], priorities[held]
            slots = self.ring.slot_of(positions)
            self.masses[slots] = self.priorities.masses(priorities)  # of repeats, the last wins
            self.indexes.reweighed(slots)
        return stale

    def draw(
        self,
        index: Index,
        view: View | None,
        count: int,
        distinct: bool,
        check_size: Callable[[int], None] = lambda steps: None,
    ) -> tuple[Drawn, int]:
        """`count` draws, which the index must be able to give, and how many steps they count as.

        Only now is it known how long whole episodes are, so `check_size` may refuse them.
        """
        total = index.tree.total
        if distinct:  # every leaf weighs 1, so a rank is a target
            targets = self._rng.choice(int(total), count, replace=False) + 0.5
        else:
            targets = self._rng.random(count) * total
        if isinstance(index.tree, SumTree):
            targets.sort()
            slots = self._rng.permutation(index.tree.find(targets))
        else:
            slots = index.tree.find(targets)
        steps = count * view.length if isinstance(view, Sequences) else count
        if isinstance(view, Episodes) and isinstance(self.store, EpisodeStore):
            steps = int(self.store.entries["length"][self.store.episode[slots]].sum())
            limits.within("steps in one batch", steps, limits.MAX_BATCH_STEPS)
            check_size(steps)
        chances = np.full(count, 1 / total) if index.masses is None else index.masses[slots] / total
        return self._drawn(view, slots, chances), steps

    def newest(self) -> Drawn:
        slots = self.ring.slot_of(np.array([self.ring.head - 1]))
        return self._drawn(Transitions() if self.schema.episodic else None, slots, np.ones(1))

    def _drawn(self, view: View | None, slots: Array, probabilities: Array) -> Drawn:
        outputs, chunks = gather(self.store, view, slots), {}
        for number in self.store.chunked:
            labels = [label for label in outputs if label[1] == number]
            chunks[number], rows = self.store.pool.collect([outputs[label] for label in labels])
            outputs.update(zip(labels, rows, strict=True))
        keys = self.keys.of(self.ring.position_of(slots))
        return Drawn(self.schema, outputs, chunks, keys, probabilities)
