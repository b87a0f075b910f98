"""A store whose steps are linked into episodes."""

import numpy as np

from replay_client.data.arrays import Array
from replay_client.data.schema import Schema
from replay_client.data.spec import TableSpec
from replay_client.data.steps import RUN, TRUNCATED, Steps
from replay_server.core.entries import Entries
from replay_server.core.ring import Ring
from replay_server.core.store import Store

Name = tuple[int, int]  # a writer, and its name for an episode
LINK_BYTES = 20  # the four columns below
WALK_CELLS = 1 << 18  # the most in one walk, where paths may differ much in length


def names_of(runs: Array) -> list[Name]:
    return list(zip(runs["writer"].tolist(), runs["episode"].tolist(), strict=True))


class EpisodeStore(Store):
    """A row is a step: the observation acted on, and what came of it.

    The observation after an episode's newest step has no row, and lives in the episode's entry.
    So an observation has an *address*: a slot, or minus an entry's number, or 0 for none.
    `after[slot]` is the address of the next observation. Followed with negative addresses
    clipped to 0, the links lead through the episode's last observation and then to zeros.
    """

    def __init__(self, schema: Schema, spec: TableSpec, ring: Ring) -> None:
        super().__init__(schema, spec, ring)
        self.after = ring.column(np.int32)
        self.before = ring.column(np.int32)  # 0 where there is no earlier step, or it is evicted
        self.episode = ring.column(np.int32)  # 0 in an empty slot
        self.step = ring.column(np.int64)  # the step's number in its episode
        last_obs = {
            f"obs{number}": (column.dtype, column.shape[1:])
            for number, column in enumerate(self.columns[: schema.obs_fields])
        }
        self.entries = Entries(
            writer=np.uint64,
            name=np.uint64,
            first=np.int64,  # the number of the oldest step held
            length=np.int64,  # steps so far, evicted ones included
            oldest=np.int32,  # the slot of step 0, good while `first` is 0
            newest=np.int32,  # the newest step's slot
            ending=np.uint8,
            **last_obs,
        )
        self.open: dict[Name, int] = {}
        # Held steps that a change has made the first or the last of their episode, or that are no
        # longer the last: what is drawable near them may differ. Whoever acts on these clears them.
        self.changed_starts: list[Array] = []
        self.changed_ends: list[Array] = []

    @property
    def bytes(self) -> int:
        return super().bytes + len(self.entries) * self.entries.bytes_per_entry

    def observations(self, field: int, addresses: Array) -> Array:
        rows = self.columns[field].take(addresses, axis=0, mode="clip")
        beside = (addresses < 0).nonzero()
        if len(beside[0]):
            rows[beside] = self.entries[f"obs{field}"][-addresses[beside]]
        return rows

    def walk(self, links: Array, slots: Array, steps: int) -> Array:
        """[steps + 1, slots]: `slots`, then where each of `steps` links leads."""
        path = np.zeros((steps + 1, len(slots)), np.int32)
        path[0] = slots
        for step in range(steps):
            links.take(path[step], out=path[step + 1], mode="clip")
            if step % 16 == 15 and not path[step + 1].any():
                break
        return path

    def reach(self, links: Array, slots: Array, steps: int) -> Array:
        """The held slots among those that `walk` would give, in room that grows with them alone."""
        found = []
        while len(slots):
            stride = min(steps, max(WALK_CELLS // len(slots), 1))
            path = self.walk(links, slots, stride)
            steps -= stride
            kept = path[:-1] if steps else path
            found.append(kept[kept > 0])
            slots = path[-1, path[-1] > 0] if steps else slots[:0]
        return np.concatenate([slots, *found])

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
        self.changed_ends.append(earlier)

        self._release_last_obs(numbers)
        for field, rows in enumerate(steps.obs):
            entries[f"obs{field}"][numbers] = rows[lasts + 1 + np.arange(len(runs))]
        entries["oldest"][numbers[earlier == 0]] = slots[firsts[earlier == 0]]
        entries["newest"][numbers] = slots[lasts]
        entries["length"][numbers] = runs["start"] + lengths
        entries["ending"][numbers] = runs["ending"]
        going = runs["ending"] == 0
        self.open.update(zip(names_of(runs[going]), numbers[going].tolist(), strict=True))
        return new

    def cut(self, names: list[Name]) -> None:
        """Closes these episodes as truncated, if they are open."""
        self._truncate(np.array([self.open.pop(n) for n in names if n in self.open], np.int64))

    def breaks(self) -> list[tuple[int, int, int]]:
        """The writer, name and first step of each episode that is held without its start."""
        late = np.flatnonzero(self.entries["first"])
        columns = (self.entries[name][late].tolist() for name in ("writer", "name", "first"))
        return list(zip(*columns, strict=True))

    def cut_at(self, breaks: set[tuple[int, int, int]], runs: Array) -> None:
        """Closes the open episodes that one of these runs would continue across a break."""
        lengths = self.entries["length"]
        names = [name for name in names_of(runs) if name in self.open]
        self.cut([name for name in names if (*name, lengths[self.open[name]]) in breaks])

    def rejoin_chunks(self, steps: Steps) -> None:
        assert steps.runs is not None
        if self.chunked:
            numbers = [self.open.get(name, 0) for name in names_of(steps.runs)]
            continued = self.entries["length"][numbers] == steps.runs["start"]
            self._rejoin_chunks(steps, self.entries["newest"][numbers] * continued)

    def evict(self, count: int) -> None:
        slots = self.ring.slots_between(self.ring.tail, self.ring.tail + count)
        super().evict(count)
        following = self.after[slots]
        self.episode[slots] = 0
        starts = following[self.episode.take(following, mode="clip") != 0]
        self.before[starts] = 0
        self.entries["first"][self.episode[starts]] = self.step[starts]
        self.changed_starts.append(starts)

        # An open episode can go too: its next run brings all that it needs to go on.
        emptied = -following[following < 0]
        if len(emptied):
            still_open = emptied[self.entries["ending"][emptied] == 0]
            writers, names = self.entries["writer"][still_open], self.entries["name"][still_open]
            for name in zip(writers.tolist(), names.tolist(), strict=True):
                del self.open[name]
            self._release_last_obs(emptied)
            self.entries.free(emptied)

    def rest_of_episode(self, position: int) -> int:
        """Steps from here to the end of an episode that began earlier; 0 at an episode's start."""
        slot = position % self.ring.slots + 1
        if position >= self.ring.head or self.step[slot] == 0:
            return 0
        return int(self.entries["length"][self.episode[slot]] - self.step[slot])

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
        runs["writer"] = self.entries["writer"][numbers[firsts]]
        runs["episode"] = self.entries["name"][numbers[firsts]]
        runs["start"] = self.step[slots[firsts]]
        runs["length"] = ends - firsts
        runs["ending"] = self.endings(following)
        addresses = np.insert(slots, ends, following)
        obs = [self.observations(field, addresses) for field in range(self.schema.obs_fields)]
        rest = [column.take(slots, axis=0) for column in self.columns[len(obs) :]]
        return Steps(len(slots), obs, rest, runs, stamps=stamps)

    def endings(self, addresses: Array) -> Array:
        """How the episode ended at each of these observations: 0 unless it is the last."""
        return self.entries["ending"].take(-addresses, mode="clip")

    def _entries_for(self, runs: Array) -> Array:
        """Each run's episode: the open one that it continues, or a new one."""
        numbers = np.array([self.open.pop(name, 0) for name in names_of(runs)], np.int64)
        gap = (numbers != 0) & (self.entries["length"][numbers] != runs["start"])
        if gap.any():
            self._truncate(numbers[gap])
            numbers[gap] = 0
        fresh = numbers == 0
        if fresh.any():
            numbers[fresh] = made = self.entries.allocate(int(fresh.sum()))
            self.entries["writer"][made] = runs["writer"][fresh]
            self.entries["name"][made] = runs["episode"][fresh]
            self.entries["first"][made] = runs["start"][fresh]
        return numbers

    def _truncate(self, numbers: Array) -> None:
        self.entries["ending"][numbers] = TRUNCATED
        self.changed_ends.append(self.entries["newest"][numbers])

    def _release_last_obs(self, numbers: Array) -> None:
        for field in self.chunked:
            if field < self.schema.obs_fields:
                self.pool.release(self.entries[f"obs{field}"][numbers])
