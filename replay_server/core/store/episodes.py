"""A store whose steps are linked into episodes."""

from collections.abc import Iterable

import numpy as np

from replay_common.arrays import Array
from replay_common.drawn import Outputs
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.steps import RUN, TERMINATED, TRUNCATED, Name, Steps, names_of
from replay_server.core.store import links
from replay_server.core.store.pool import Pool
from replay_server.core.store.ring import Move, Ring
from replay_server.core.store.segments import Segments
from replay_server.core.store.store import Break, Lend, Store

_TRIES = 4  # entries for each episode that is wanted: most of the entries are in use
_LINK_COST = 300  # about so many slots are searched in the time that one more link takes to follow
_SEARCH_SLICE = 1 << 16


class EpisodeStore(Store):
    """A slot holds a step: the observation acted on, and what came of it.

    The observation after an episode's newest step has no slot, and lives in the episode's entry.
    Its address is minus the entry's number. `after[slot]` is the address of the next observation.
    """

    slot_bytes = 20  # the four columns below

    def __init__(self, schema: Schema, spec: TableSpec, ring: Ring, segments: Segments) -> None:
        super().__init__(schema, spec, ring, segments)
        self.after = ring.column(np.int32)
        self.before = ring.column(np.int32)  # 0 where there is no earlier step, or it is evicted
        self.episode = ring.column(np.int32)  # the entry's number, or 0 in an empty slot
        self.step = ring.column(np.int64)  # the step's number in its episode
        last_obs = {
            f"obs{number}": (column.cells.dtype, column.cells.shape[1:])
            for number, column in enumerate(self.columns[: schema.obs_fields])
        }
        self.entries = Pool(
            sender=np.uint64,
            name=np.uint64,
            first=np.int64,  # the number of the oldest step held
            length=np.int64,  # steps so far, evicted ones included
            oldest=np.int32,  # the slot of step 0, good while `first` is 0
            newest=np.int32,  # the newest step's slot
            ending=np.uint8,
            **last_obs,
        )

    @property
    def bytes(self) -> int:
        return super().bytes + len(self.entries) * self.entries.bytes_per_entry

    @property
    def episodes(self) -> int:
        if not self.deleted.held:
            return len(self.entries)
        return len(self.entries) - int(np.count_nonzero(self.deleted.flags[self.entries["newest"]]))

    def append(self, steps: Steps, order: Array | None) -> Array:
        assert steps.runs is not None
        runs, count = steps.runs, steps.count
        lengths = runs["length"]
        numbers = self._entries_for(runs)
        lasts = np.cumsum(lengths) - 1
        firsts = lasts - lengths + 1
        run_of = np.repeat(np.arange(len(runs)), lengths)
        stored = np.arange(count) if order is None else order

        obs_rows = stored + run_of[stored]
        rest = steps.rest if order is None else [rows.take(order, axis=0) for rows in steps.rest]
        new = self._write([rows.take(obs_rows, axis=0) for rows in steps.obs] + rest, None, count)
        slots = np.empty(count, np.int64)  # in the order of the runs
        slots[stored] = new

        entries = self.entries
        earlier = entries["newest"][numbers]
        self.after[slots[:-1]] = slots[1:]
        self.after[slots[lasts]] = -numbers
        self.before[slots[1:]] = slots[:-1]
        self.before[slots[firsts]] = earlier
        self.after[earlier] = slots[firsts]
        self.after[0] = 0
        self.episode[slots] = numbers[run_of]
        self.step[slots] = np.arange(count) + (runs["start"] - firsts)[run_of]

        self._release_last_obs(numbers)
        for field, rows in enumerate(steps.obs):
            entries[f"obs{field}"][numbers] = rows[lasts + 1 + np.arange(len(runs))]
        entries["oldest"][numbers[earlier == 0]] = slots[firsts[earlier == 0]]
        entries["newest"][numbers] = slots[lasts]
        entries["length"][numbers] = runs["start"] + lengths
        entries["ending"][numbers] = runs["ending"]
        going = runs["ending"] == 0
        self.open.update(zip(names_of(runs[going]), numbers[going].tolist(), strict=True))
        if self.deleted.open:
            is_deleted = np.array([name in self.deleted.open for name in names_of(runs)])
            self.deleted.add(slots[is_deleted[run_of]])
            self.deleted.open.difference_update(names_of(runs[~going]))
        return new

    def whole(self, slots: Array) -> tuple[Array, list[Name]]:
        numbers = np.unique(self.episode[slots])
        return self._search(numbers), self._names_if_open(numbers)

    def move(self, move: Move) -> None:
        self.after, self.before = move.column(self.after, True), move.column(self.before, True)
        self.episode, self.step = move.column(self.episode), move.column(self.step)
        for name in "oldest", "newest":
            self.entries[name][:] = move.slots(self.entries[name])
        super().move(move)

    def truncate(self, names: list[Name]) -> None:
        self.deleted.open.difference_update(names)
        self._truncate(np.array([self.open.pop(n) for n in names if n in self.open], np.int64))

    def breaks(self) -> list[Break]:
        late = np.flatnonzero(self.entries["first"])
        columns = (self.entries[name][late].tolist() for name in ("sender", "name", "first"))
        return list(zip(*columns, strict=True))

    def evict(self, slots: Array) -> None:
        super().evict(slots)
        following = self.after[slots]
        self.episode[slots] = 0
        starts = following[self.episode.take(following, mode="clip") != 0]
        self.before[starts] = 0
        self.entries["first"][self.episode[starts]] = self.step[starts]
        self.new_starts.append(starts)

        # An open episode can go too: its next run brings all that it needs to go on.
        emptied = -following[following < 0]
        if len(emptied):
            for name in self._names_if_open(emptied):
                del self.open[name]
            self._release_last_obs(emptied)
            self.entries.free(emptied)

    def read(self, start: int, stop: int) -> Steps:
        slots = self.ring.slots_between(start, stop)
        numbers = self.episode[slots]
        stamps = None
        stretches = np.flatnonzero(np.diff(numbers, prepend=0))
        if len(np.unique(numbers[stretches])) < len(stretches):  # episodes are interleaved
            _, first_seen, which = np.unique(numbers, return_index=True, return_inverse=True)
            stamps = np.argsort(first_seen[which], kind="stable")
            slots, numbers = slots[stamps], numbers[stamps]
        firsts = np.flatnonzero(np.diff(numbers, prepend=0))
        ends = np.append(firsts[1:], len(slots))
        following = self.after[slots[ends - 1]]

        runs = np.empty(len(firsts), RUN)
        runs["sender"] = self.entries["sender"][numbers[firsts]]
        runs["episode"] = self.entries["name"][numbers[firsts]]
        runs["start"] = self.step[slots[firsts]]
        runs["length"] = ends - firsts
        runs["ending"] = self._endings(following)
        obs = list(self.observations("obs", np.insert(slots, ends, following)).values())
        rest = [column.cells.take(slots, axis=0) for column in self.columns[len(obs) :]]
        return Steps(len(slots), obs, rest, runs, stamps=stamps)

    def steps_until(self, slots: Array) -> Array:
        """These steps and all that are held before them in their episodes; maybe later ones too."""
        earlier = self.extent(slots)[0]
        if self._is_too_far(earlier):
            return self._search(self.episode[slots])
        return links.reach(self.before, slots, int(earlier.max()))

    # What views read. `Reader` describes these.

    def ahead(self, slots: Array, steps: int) -> Array:
        return links.walk(self.after, slots, steps)

    def behind(self, slots: Array, steps: int) -> Array:
        return links.walk(self.before, slots, steps)

    def follow(self, slots: Array, counts: Array) -> Array:
        ends = np.cumsum(counts)
        addresses = np.empty(ends[-1], np.int32)
        links.fill(addresses, ends - counts, self.after, slots, counts)
        return addresses

    def seek(self, slots: Array, distances: Array) -> Array:
        episode, step = self.episode[slots], self.step[slots]
        # Guess that the episode's steps lie evenly apart, as one writer leaves them.
        newest = self.entries["newest"][episode]
        other = np.where(newest == slots, self.before[slots], newest)  # any other step of it
        apart = self.ring.position_of(other.astype(np.int64)) - self.ring.position_of(slots)
        stride = np.abs(apart) / np.maximum(np.abs(self.step[other] - step), 1)
        found = self.ring.slot_of(slots - 1 + np.rint(distances * stride).astype(np.int64))
        missed = (self.episode[found] != episode) | (self.step[found] != step + distances)
        if not missed.any():
            return found
        if self._is_too_far(np.abs(distances[missed])):
            found[missed] = self._search_steps(episode[missed], (step + distances)[missed])
            return found
        for way, steps in (self.after, distances), (self.before, -distances):
            if len(chosen := np.flatnonzero(missed & (steps > 0))):
                found[chosen] = links.ends(way, slots[chosen], steps[chosen])
        return found

    def extent(self, slots: Array) -> tuple[Array, Array]:
        episode, step = self.episode[slots], self.step[slots]
        return step - self.entries["first"][episode], self.entries["length"][episode] - step - 1

    def episode_starts(
        self, count: int, length: int, rng: np.random.Generator, oldest: int
    ) -> Array | None:
        """Only those from position `oldest` on."""
        entries = self.entries

        def starts_of(numbers: Array) -> Array:
            fits = (entries["ending"][numbers] != 0) | (entries["length"][numbers] >= length)
            slots: Array = entries["oldest"][numbers[fits & (entries["first"][numbers] == 0)]]
            if oldest > self.ring.tail:
                slots = slots[self.ring.position_of(slots.astype(np.int64)) >= oldest]
            return slots[~self.deleted.flags[slots]] if self.deleted.held else slots

        room = len(entries["first"])
        if room > _TRIES * count:  # so trying some at random is less work than looking at all
            found = starts_of(rng.integers(room, size=_TRIES * count))
            if len(found) >= count:
                return found[:count]
        found = starts_of(np.arange(room))
        return found[rng.integers(len(found), size=count)] if len(found) else None

    def observations(
        self,
        name: str,
        addresses: Array,
        numbers: Iterable[int] | None = None,
        lend: Lend | None = None,
    ) -> Outputs:
        outputs: Outputs = {}
        last = (addresses < 0).nonzero()
        for number in range(self.schema.obs_fields) if numbers is None else numbers:
            cells = self._take(number, addresses, lend)
            if len(last[0]):
                cells[last] = self.entries[f"obs{number}"][-addresses[last]]
            outputs[name, number] = cells
        return outputs

    def flags(self, addresses: Array) -> Outputs:
        endings = self._endings(addresses)
        return {
            ("terminated", None): endings & TERMINATED != 0,
            ("truncated", None): endings & TRUNCATED != 0,
        }

    def episode_lengths(self, slots: Array) -> Array:
        lengths: Array = self.entries["length"][self.episode[slots]]
        return lengths

    def whole_episodes(self, firsts: Array) -> Array:
        lengths = self.episode_lengths(firsts)
        ends = np.cumsum(lengths)
        places = ends - lengths
        # Guess that each episode was stored in one piece, and follow the links of the others.
        slots = self.ring.slot_of(np.repeat(firsts - 1 - places, lengths) + np.arange(ends[-1]))
        scattered = slots[ends - 1] != self.entries["newest"][self.episode[firsts]]
        links.fill(slots, places[scattered], self.after, firsts[scattered], lengths[scattered])
        return slots

    def _names_if_open(self, numbers: Array) -> list[Name]:
        still_open = numbers[self.entries["ending"][numbers] == 0]
        senders, names = self.entries["sender"][still_open], self.entries["name"][still_open]
        return list(zip(senders.tolist(), names.tolist(), strict=True))

    def _is_too_far(self, distances: Array) -> bool:
        """Whether one search of the table is less work than following so many links."""
        return int(distances.max()) * _LINK_COST + int(distances.sum()) > len(self.ring)

    def _search(self, episodes: Array) -> Array:
        """The slots of all the steps that these episodes hold."""
        ring, is_wanted = self.ring, np.zeros(len(self.entries["first"]), bool)
        is_wanted[episodes] = True
        return np.concatenate(
            [
                span.start + np.flatnonzero(is_wanted.take(self.episode[span]))
                for start in range(ring.tail, ring.head, _SEARCH_SLICE)
                for span in ring.spans(start, min(start + _SEARCH_SLICE, ring.head))
            ]
        )

    def _search_steps(self, episodes: Array, steps: Array) -> Array:
        """The slots of the steps with these numbers, in these episodes."""
        slots, entries, wanted = self._search(episodes), self.entries, np.unique(episodes)
        # Lay the episodes end to end. `zero` is where each one's step 0 would be.
        lengths, zero = entries["length"][wanted], np.zeros_like(entries["length"])
        zero[wanted] = np.cumsum(lengths - entries["first"][wanted]) - lengths
        in_order = np.empty(len(slots), np.int32)
        in_order[zero[self.episode[slots]] + self.step[slots]] = slots
        found: Array = in_order[zero[episodes] + steps]
        return found

    def _endings(self, addresses: Array) -> Array:
        """How the episode ended at each of these observations: 0 unless it is the last."""
        return self.entries["ending"].take(-addresses, mode="clip")

    def _slots_before(self, steps: Steps) -> Array:
        assert steps.runs is not None
        numbers = [self.open.get(name, 0) for name in names_of(steps.runs)]
        continued = self.entries["length"][numbers] == steps.runs["start"]
        slots: Array = self.entries["newest"][numbers] * continued
        return slots

    def _entries_for(self, runs: Array) -> Array:
        """Each run's episode: the open one that it continues, or a new one."""
        names = names_of(runs)
        numbers = np.array([self.open.pop(name, 0) for name in names], np.int64)
        broken = self.entries["length"][numbers] != runs["start"]
        if self.expected_breaks:
            starts = zip(names, runs["start"].tolist(), strict=True)
            broken |= [(*name, start) in self.expected_breaks for name, start in starts]
        broken &= numbers != 0
        if broken.any():
            self._truncate(numbers[broken])
            numbers[broken] = 0
        fresh = numbers == 0
        if fresh.any():
            numbers[fresh] = made = self.entries.allocate(int(fresh.sum()))
            self.entries["sender"][made] = runs["sender"][fresh]
            self.entries["name"][made] = runs["episode"][fresh]
            self.entries["first"][made] = runs["start"][fresh]
        return numbers

    def _truncate(self, numbers: Array) -> None:
        self.entries["ending"][numbers] = TRUNCATED
        self.truncated_ends.append(self.entries["newest"][numbers])

    def _release_last_obs(self, numbers: Array) -> None:
        for field in range(self.schema.obs_fields):
            self.columns[field].release(self.entries[f"obs{field}"][numbers])
