"""Hypothesis plays a shard's table against its twin. CORE_EXAMPLES=5000 makes a long run."""

import itertools
import os
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from replay_client import Episodes, Offsets, Sequences, Streams, Transitions
from replay_common.steps import RUN, Insertion, LatePriorities
from replay_common.views.choice import choose
from replay_common.views.goals import Goals
from replay_server.core.select import indexes
from replay_server.core.select.indexes import MAX_INDEXES
from replay_server.core.store import columns, episodes, links
from tests.server.core import twin
from tests.server.core.columns import (
    episode_schema,
    nested,
    packed_steps,
    table_shard,
    table_spec,
    values,
    written_fields,
)
from tests.server.core.twin_table import TwinTable
from tests.support import KINDS, SEED, assert_identical
from tests.support.pace import cases

depths = st.sampled_from([1, 1, 2, 4])
offsets = st.integers(-4, 5) | st.lists(
    st.sampled_from([*range(-4, 6), 18]), min_size=1, max_size=3
)
PATHS = [
    "obs",
    "obs.id",
    "obs.frame",
    "action",
    "reward",
    "reward.red",
    "extras",
    "terminated",
    "truncated",
]
paths = st.dictionaries(st.sampled_from(PATHS), offsets, min_size=1, max_size=3)
STRATEGIES = ["future", "final", "episode"]
views = st.one_of(
    paths.map(lambda each: Offsets(dict(sorted(each.items())))),
    st.builds(Streams, st.sampled_from([3, 1, 2, 4, 7, 18])),
    st.tuples(st.sampled_from(STRATEGIES), depths),  # goals, whose paths depend on the fields
    st.builds(Transitions, st.integers(1, 5), st.sampled_from([0, 0.5, 0.75, 1]), depths),
    st.builds(
        Sequences,
        st.sampled_from([1, 2, 3, 4, 18]),
        pad=st.booleans(),
        past=st.integers(0, 3),
        period=st.integers(1, 3),
        frame_stack=depths,
        extras=st.sampled_from(["all", "first"]),
        keys=st.booleans(),
    ),
    st.just(Episodes()),
)
writers, environments = st.integers(1, 2), st.integers(0, 2)
randoms = st.integers(0, 2**16).map(np.random.default_rng)
EXAMPLES = int(os.environ.get("CORE_EXAMPLES", 15))
PRIORITIES = [0.0, 0.5, 2.0, 7.0, 90.0]


@dataclass
class Playing:
    """An environment's episode, as its writer sees it. Its base is its name."""

    base: int
    number: int = 0


class TableAgainstTwin(RuleBasedStateMachine):
    def __init__(self, kind, width):
        super().__init__()
        self.kind, self.width = kind, twin.WithGoal(width)
        self.bases = itertools.count(twin.EPISODE_IDS, twin.EPISODE_IDS)
        self.stamps = itertools.count()
        self.playing = {}
        self.awaited = {1: {}, 2: {}}  # for each writer: positions, by stamp

    @initialize(
        capacity=st.sampled_from([20, 1, 2, 5, 8, 50]),
        watched=st.lists(views, max_size=2),
        neglected=st.lists(views, min_size=2, max_size=3),
        rng=randoms,
    )
    def start(self, capacity, watched, neglected, rng):
        choices = [(), *twin.mutable_parts(self.width) * 2]
        mutable = choices[rng.integers(len(choices))]
        spec = table_spec(self.kind, capacity, mutable=mutable, **twin.settings(self.width))
        self.table, self.twin = table_shard(spec, episode_schema(self.width)), TwinTable(spec)
        self.watched = self.made(watched)  # their indexes catch up after every rule
        self.neglected = self.made(neglected)  # and these only now and then
        self.asked = [Transitions()]
        for view in self.neglected:
            self.checked_index(view)

    def made(self, views):
        return [twin.goals(v[0], self.width, v[1]) if type(v) is tuple else v for v in views]

    @rule(
        writer=writers,
        count=st.sampled_from([3, 1, 2, 7, 15, 60]),
        width=st.sampled_from([1, 2, 3, 3, 12]),
        end_chance=st.sampled_from([0.2, 0, 0.05, 0.7]),
        rng=randoms,
    )
    def write(self, writer, count, width, end_chance, rng):
        """One request, with the steps of up to `width` environments in any order."""
        steps = []
        for environment in rng.choice(rng.permutation(max(width, 3))[:width], count).tolist():
            now = self.playing.setdefault((writer, environment), Playing(next(self.bases)))
            ending = int(rng.integers(1, 4)) if rng.random() < end_chance else 0
            priority = rng.choice(PRIORITIES) if rng.random() < 0.6 else None
            steps.append((now.base, now.number, ending, priority, next(self.stamps)))
            now.number += 1
            if ending:
                del self.playing[writer, environment]
        by_run = [list(run) for _, run in itertools.groupby(sorted(steps), lambda step: step[0])]
        taken = self.take_in(writer, by_run)
        refused = self.table.intake.too_large(taken, 2**40)
        late = self.late_priorities(writer, rng) if self.kind == "prioritized" else None
        assert set(refused) == self.tell_twin(writer, steps, by_run)
        if late is not None:
            late.awaited = np.array(list(self.awaited[writer]), int)
        self.table.insert(Insertion(writer, 0, 0, [], late=late), taken, refused, 0.0)

    def take_in(self, writer, by_run):
        runs = [(writer, run[0][0], run[0][1], len(run), run[-1][2]) for run in by_run]
        obs_ids = [
            base + start + n for _, base, start, length, _ in runs for n in range(length + 1)
        ]
        bases, numbers, _, priorities, stamps = zip(*itertools.chain(*by_run), strict=True)
        packed = packed_steps(
            self.table,
            values(obs_ids, np.add(bases, numbers), self.width),
            len(stamps),
            np.array(runs, RUN),
            np.array(priorities, float) if any(p is not None for p in priorities) else None,
            np.array(stamps) if self.kind == "prioritized" or len(runs) > 1 else None,
        )
        return self.table.store.take_in(packed)

    def tell_twin(self, writer, steps, by_run):
        """Returns the names of the episodes that are too long."""
        refused = set()
        for run in by_run if self.kind == "episodic" else [[step] for step in steps]:
            name, start = (writer, run[0][0]), run[0][1]
            so_far = self.twin.open[name].length if name in self.twin.open else 0
            fits = start + len(run) <= self.twin.spec.capacity
            if self.kind == "episodic" and start == so_far and not fits:
                self.twin.open.pop(name, None)
                refused.add(name)
                continue
            for base, number, ending, priority, stamp in run:
                if priority is None:
                    self.awaited[writer][stamp] = len(self.twin.rows)
                self.twin.add_step(name, base, number, ending, priority)
        return refused

    def late_priorities(self, writer, rng):
        awaited = self.awaited[writer]
        stamps = [each for each in awaited if rng.random() < 0.5]
        priorities = rng.choice(PRIORITIES, len(stamps)) * 3
        for stamp, priority in zip(stamps, priorities, strict=True):
            self.twin.update(awaited.pop(stamp), priority)
            self.twin.highest = max(self.twin.highest, priority)  # even if its step is gone
        return LatePriorities(np.array(stamps, int), priorities, awaited=None)

    @precondition(lambda self: self.playing)
    @rule(rng=randoms, lost=st.integers(0, 2))
    def cut_or_lose_steps(self, rng, lost):
        writer, environment = list(self.playing)[rng.integers(len(self.playing))]
        if lost:
            self.playing[writer, environment].number += lost
            return
        base = self.playing.pop((writer, environment)).base
        self.table.insert(Insertion(writer, 0, 0, [base]), None, (), 0.0)
        self.twin.cut((writer, base))

    @precondition(lambda self: self.twin.open)
    @rule(writer=writers)
    def dismiss(self, writer):
        """The writer may come back, and go on with the same episodes."""
        self.table.dismiss(writer, 0.0)
        self.awaited[writer] = {}
        for name in [name for name in self.twin.open if name[0] == writer]:
            self.twin.cut(name)
        assert writer not in self.table.unfinished_senders()

    @precondition(lambda self: self.twin.held)
    @rule(share=st.sampled_from([0.9, 0.6, 0.01, 1]))
    def trim(self, share):
        limit, spared = int(self.table.footprint * share), 1
        if self.kind == "episodic":  # whose open episodes come before its newest finished one
            spared = 0 if self.twin.open else self.twin.rows[-1].episode.length
        must_evict = self.table.footprint > limit and len(self.twin.held) > spared
        assert self.table.trim(limit) == must_evict
        assert self.table.footprint <= limit or self.table.size == spared
        assert self.table.size >= spared
        self.twin.evict_to(self.table.evicted)

    @precondition(lambda self: self.twin.rows)
    @rule(count=st.integers(1, 12), rng=randoms)
    def update(self, count, rng):
        positions = rng.integers(max(self.twin.evicted - 3, 0), len(self.twin.rows), count)
        priorities = rng.choice(PRIORITIES, count)
        held = list(map(self.twin.update, positions.tolist(), priorities))
        positions = self.table.keys.positions(self.table.keys.of(positions))
        self.table.reweigh(positions, priorities)
        assert self.table.ring.holds(positions).tolist() == held

    @precondition(lambda self: self.twin.rows and self.twin.spec.mutable)
    @rule(count=st.integers(1, 30), rng=randoms)
    def write_back(self, count, rng):
        """Some steps twice, some that are evicted, and some that are yet to come."""
        positions = rng.integers(max(self.twin.evicted - 3, 0), len(self.twin.rows) + 2, count)
        parts = rng.permutation(self.twin.spec.mutable)[: rng.integers(1, 3)].tolist()
        ids = next(self.bases) + np.arange(count)
        for position, new_id in zip(positions.tolist(), ids.tolist(), strict=True):
            self.twin.write_back(position, parts, new_id)
        fields = written_fields(self.table.schema, parts, ids, self.width)
        self.table.store.write_back(positions, fields)

    def change_a_little(self, rng):
        writer, choice = int(rng.integers(1, 3)), rng.random()
        if choice < 0.1 and self.playing:
            self.cut_or_lose_steps(rng, int(rng.integers(2)))
        elif choice < 0.15:
            self.dismiss(writer)
        elif choice < 0.25 and self.twin.held:
            self.trim(rng.choice([0.9, 0.6]))
        elif choice < 0.35 and self.twin.rows:
            self.update(3, rng)
        else:
            self.write(writer, int(rng.integers(1, 8)), 3, rng.choice([0, 0.3]), rng)

    @rule(changes=st.sampled_from([3, 1, 8]), slices=st.sampled_from([0, 0.5]), rng=randoms)
    def catch_up(self, changes, slices, rng):
        """After many changes, or with changes between slices."""
        for _ in range(changes):
            self.change_a_little(rng)
            for view in self.neglected:
                if rng.random() < slices:
                    self.table.indexes.get(view.window)
        for view in self.neglected:
            self.checked_index(view)

    @rule(rng=randoms)
    def catch_up_while_inserts_outrun_the_slices(self, rng):
        view = self.neglected[rng.integers(len(self.neglected))]
        for _ in range(120):
            self.write(1, 4 * indexes._SCAN_SLICE, 3, 0.2, rng)
            if self.table.indexes.get(view.window) is not None:
                return self.check_draw(view)
        raise AssertionError("the draw starves")

    @precondition(lambda self: self.twin.held)
    @rule(view=views)
    def begin_an_index(self, view):
        self.asked += self.made([view])
        self.table.indexes.get(self.asked[-1].window)

    @precondition(lambda self: self.twin.held)
    @rule(
        more=st.lists(views, max_size=2),
        crowd=st.sampled_from([0, 0, 0, 0, MAX_INDEXES + 1]),
        rng=randoms,
    )
    def draw(self, more, crowd, rng):
        self.asked += self.made(more)
        crowding = [Transitions(n_step=n + 1, gamma=1) for n in range(crowd)]
        for view in self.asked[-3:] + self.watched + self.neglected[:1] + crowding:
            self.check_draw(view, int(rng.integers(self.table.size + 3) * (rng.random() < 0.5)))
        assert len(self.table.indexes) <= MAX_INDEXES

    @precondition(lambda self: self.twin.held)
    @rule(piece=st.sampled_from([100, 1, 3, 7]))
    def go_on_with_a_copy(self, piece):
        old, ring = self.table, self.table.ring
        new = self.table = table_shard(old.spec, old.schema)
        new.skip_to(ring.tail)
        for start in range(ring.tail, ring.head, piece):
            steps = old.store.read(start, min(start + piece, ring.head))
            steps = new.store.take_in(old.store.hand_out(steps))
            new.store.merge_copies(steps)
            new.append(steps)
        for code, buffers in [*old.save(), *old.selector.save_steps(ring.head, 8 * piece)]:
            new.loaders()[code]([memoryview(each).tobytes() for each in buffers], np.copy)
        new.intake.dropped, new.selector.highest = old.intake.dropped, old.selector.highest
        self.check_draw(Transitions(frame_stack=2))

    def checked_index(self, view, newest=0):
        """What is drawable, once every such step has been found at its own place in the urn."""
        while (index := self.table.indexes.get(view.window)) is None:
            pass
        drawable, masses = self.table.drawable(index, newest), self.twin.masses(view, newest)
        assert drawable.urn.total == pytest.approx(sum(masses.values()), rel=1e-12)
        if masses:
            by_slot = {p % self.twin.spec.capacity + 1: mass for p, mass in masses.items()}
            slots, rng = sorted(by_slot), np.random.default_rng(0)
            if newest:  # whose urn has an order of its own, so go through it from end to end
                ranks = np.arange(0.25, drawable.urn.total, 0.5)  # no mass is below 0.5
                found, counts = np.unique(drawable.urn.slots_at(ranks, rng), return_counts=True)
                assert np.abs(counts - [2 * by_slot[each] for each in found]).max() <= 1
            else:
                sizes = np.array([by_slot[each] for each in slots])
                found = drawable.urn.slots_at(np.cumsum(sizes) - sizes / 2, rng)
            assert sorted(found) == slots
        return drawable

    def check_draw(self, view, newest=0):
        drawable, masses = self.checked_index(view, newest), self.twin.masses(view, newest)
        if not masses:
            return
        distinct = self.kind != "prioritized"
        labels = choose(view, self.table.schema, ()).gathered
        drawn, _ = self.table.draw(drawable, view, len(masses), distinct, labels=labels)
        positions = self.table.keys.positions(drawn.keys).tolist()
        assert not distinct or sorted(positions) == list(masses)
        chances = np.array([masses[each] for each in positions]) / sum(masses.values())
        np.testing.assert_allclose(drawn.probabilities, chances, rtol=1e-12)
        draws = [(self.twin.rows[p].episode, self.twin.rows[p].number) for p in positions]
        data = nested(drawn)
        if isinstance(view, Episodes):  # a shard sends them packed, with each observation once
            expected = twin.expected_data(Episodes(packed=True), draws, self.width)
            seen = [each.obs_id(n) for each, _ in draws for n in range(each.length + 1)]
            expected["obs"] = twin.observation(seen, self.width)
            del expected["next_obs"]
        elif isinstance(view, Streams):
            expected = self.expected_streams(view, newest, draws, data["keys"])
        else:
            expected = twin.expected_data(view, draws, self.width)
        if isinstance(view, Goals):
            self.check_goals(view, draws, data.pop("goal")["frame"])
        if isinstance(view, Sequences) and view.keys:
            steps = range(-view.past, view.length)
            expected["keys"] = self.keys_of([[(each, n + k) for k in steps] for each, n in draws])
        assert_identical(data, expected)

    def keys_of(self, windows):
        held = self.twin.held
        rows = [(row.episode, row.number) for row in self.twin.rows[held.start :]]
        keys = dict(zip(rows, self.table.keys.of(np.array(held)).tolist(), strict=True))
        return np.array([[keys.get(row, -1) for row in window] for window in windows])

    def expected_streams(self, view, newest, draws, keys):
        """The keys tell which episode a window went on with, and that must be one that it may."""
        allowed, windows = self.twin.stream_starts(view, newest), []
        begins_again = []
        for drawn, positions in zip(draws, self.table.keys.positions(keys), strict=True):
            window = [drawn]
            for position in positions[1:]:
                episode, number = window[-1]
                if number < episode.length:
                    window.append((episode, number + 1))
                elif allowed:
                    assert self.twin.rows[position].episode in allowed
                    window.append((self.twin.rows[position].episode, 0))
                else:
                    begins_again.append((len(windows), len(window)))
                    window.append(drawn)
            windows.append(window)
        expected = twin.streams(windows, self.width) | {"keys": self.keys_of(windows)}
        for place in begins_again:
            expected["is_first"][place] = True
            for paid in expected["reward"].values():
                paid[place] = 0
        return expected

    def check_goals(self, view, draws, frames):
        for goal, draw in zip(twin.achieved(frames, self.width).tolist(), draws, strict=True):
            allowed = twin.frame(twin.goal_ids(view, *draw), self.width)
            assert goal in twin.achieved(allowed, self.width).tolist()

    @invariant()
    def counters_and_watched_views_agree(self):
        table, held = self.table, self.twin.held
        assert (table.evicted, table.inserted) == (held.start, held.stop)
        assert table.intake.dropped == self.twin.dropped
        assert self.table.store.episodes == len({self.twin.rows[each].episode for each in held})
        kept = {name for name, each in self.twin.open.items() if each.first < each.length}
        assert set(self.table.intake.open_episodes) == kept
        if self.kind == "prioritized":
            assert table.selector.highest == self.twin.highest
        for view in self.watched:
            self.checked_index(view)

    @invariant()
    def each_column_holds_just_what_is_referenced(self):
        table, store, ring = self.table, self.table.store, self.table.ring
        waiting = list(table.intake.waiting()) if self.kind == "episodic" else []
        for number, column in enumerate(store.columns):
            if not isinstance(column, columns.ChunkColumn):
                continue
            owners = [ring.read(column.cells, ring.tail, ring.head)]
            owners += [steps.columns[number] for steps in waiting]
            if number < table.schema.obs_fields:
                owners.append(store.entries[f"obs{number}"])
            cells = np.concatenate(owners)
            cells = cells[cells != 0]
            assert len(cells) == column._chunks["owned"].sum()
            blobs = column.hand_out([cells])[1].blobs
            if isinstance(column, columns.BlobColumn):
                assert len(column._by_digest) == len(set(blobs)) == len(blobs)
            else:
                assert len(set(cells)) == len(cells)
            assert len(column._chunks) == len(blobs)
            assert column.chunk_bytes == sum(len(blob) + column.overhead for blob in blobs)
        assert table.bytes >= store.chunk_bytes + len(ring) * ring.bytes_per_slot
        assert (table.bytes == 0) == (not len(ring) and not waiting)


@pytest.fixture(autouse=True)
def in_miniature(monkeypatch):
    """So that tables this small are scanned in slices, and their episodes walked in strides."""
    monkeypatch.setattr(indexes, "_SCAN_SLICE", 3)
    monkeypatch.setattr(indexes, "_MOST_NOTES", 2)
    monkeypatch.setattr(episodes, "_LINK_COST", 1)
    monkeypatch.setattr(episodes, "_SEARCH_SLICE", 7)
    monkeypatch.setattr(episodes, "_TRIES", 1)
    monkeypatch.setattr(links, "_WALK_CELLS", 4)


@pytest.mark.parametrize(
    ("kind", "width"), cases(KINDS, [*twin.WIDTHS, twin.VARIED], quick=twin.EACH_FORM)
)
def test_a_table_agrees_with_its_twin(kind, width):
    run_state_machine_as_test(
        seed(f"{SEED} {kind} {width}")(lambda: TableAgainstTwin(kind, width)),
        settings=settings(
            max_examples=EXAMPLES,
            stateful_step_count=40,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )


@pytest.mark.parametrize(
    ("kind", "width"),
    cases(KINDS, [*twin.WIDTHS, twin.VARIED], quick=[("uniform", twin.SMALL)]),
)
def test_so_do_views_of_every_kind_that_are_left_behind_together(kind, width):
    """Hypothesis favours small tables and short plays. This is one long play on a larger one."""
    rng, machine = np.random.default_rng(SEED), TableAgainstTwin(kind, width)
    neglected = [
        *zip(STRATEGIES, [1, 1, 3], strict=True),
        Streams(6),
        Offsets({"obs": [-3, 0, 4], "action": [2]}),
        Sequences(4, pad=False, past=2, period=2, keys=True),
        Episodes(),
    ]
    machine.start(70, [], neglected, rng)
    for _ in range(3 * EXAMPLES):
        machine.catch_up(
            rng.choice([1, 3, 8, 40], p=[0.3, 0.3, 0.3, 0.1]), rng.choice([0, 0.5]), rng
        )
        if machine.twin.rows and machine.twin.spec.mutable:
            machine.write_back(5, rng)
        for view in machine.neglected:
            machine.check_draw(view, int(rng.choice([0, 0, 25])))
