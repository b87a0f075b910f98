"""Where an episodic table's open episodes wait, so that each enters the ring whole."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from replay_client.data.arrays import Array, Rows
from replay_client.data.steps import TRUNCATED, Steps
from replay_client.limits import MIB
from replay_server.core.episodes import LINK_BYTES, Name, names_of
from replay_server.core.store import Store

_PIECE_BYTES = 1100  # its Python objects, which dwarf a piece of one small step
_SMALL_PIECE_BYTES = 16_384  # the next piece is joined to one that holds less
_BATCH_BYTES = MIB  # episodes leave a little at a time, so that they are never held twice


@dataclass
class _Episode:
    pieces: list[Steps] = field(default_factory=list)  # one run each
    length: int = 0
    bytes: float = 0  # once stored, chunks included


class Unfinished:
    """A piece has its fields side by side in two arrays, or each field would cost it an object."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.open: dict[Name, _Episode] = {}
        self.steps = self._pieces = 0
        self._waiting_bytes = 0.0
        self.dropped = 0  # steps of episodes whose start never came here, or is gone

    @property
    def bytes(self) -> int:
        """Apart from chunks, which the store counts already."""
        rows = self.steps * (self._store.ring.bytes_per_slot - LINK_BYTES)
        return rows + self._pieces * _PIECE_BYTES

    @property
    def claimed_bytes(self) -> int:
        """What the open episodes take with their chunks, and will take once they have finished."""
        return int(self._waiting_bytes) + self._pieces * _PIECE_BYTES

    def too_large(self, steps: Steps, max_bytes: int) -> dict[Name, int]:
        """The episodes that these steps would grow past the shard's room, and their lengths."""
        assert steps.runs is not None
        refused = {}
        waiting = float(self.claimed_bytes)
        runs = zip(
            names_of(steps.runs), steps.runs.tolist(), self._bytes_by_run(steps), strict=True
        )
        for name, (_, _, start, length, ending), added in runs:
            episode = self.open[name] if start and name in self.open else _Episode()
            if start != episode.length:
                continue
            added += _PIECE_BYTES * (not ending)
            # Open episodes can't be evicted, so together they must fit.
            size = added + (episode.bytes if ending else waiting)
            if start + length > self._store.ring.slots or size > max_bytes:
                refused[name] = start + length
            waiting += -episode.bytes if ending or name in refused else added
        return refused

    def add(self, steps: Steps, refused: Collection[Name]) -> Iterator[Steps]:
        """Returns the episodes that these steps finish, in batches that must all be stored."""
        assert steps.runs is not None
        finished = []
        runs = zip(
            names_of(steps.runs), steps.runs.tolist(), self._bytes_by_run(steps), strict=True
        )
        for piece, (name, (_, _, start, length, ending), added) in zip(
            _each_run(steps), runs, strict=True
        ):
            if name in self.open and self.open[name].length != start:
                finished.append(self._end(name, TRUNCATED))
            if start and name not in self.open:
                self.dropped += length
                self._release([piece])
                continue
            episode = self.open.setdefault(name, _Episode())
            self._extend(episode, piece)
            episode.length += length
            episode.bytes += added
            self.steps += length
            self._waiting_bytes += added
            if name in refused:
                self._release(list(self._taken([self._end(name, TRUNCATED)])))
            elif ending:
                finished.append(self._end(name, ending))
        return self._batches(self._taken(finished))

    def cut(self, names: list[Name]) -> Iterator[Steps]:
        ended = [self._end(name, TRUNCATED) for name in names if name in self.open]
        return self._batches(self._taken(ended))

    def waiting(self) -> Iterator[Steps]:
        """What `add` would take to bring back all that waits here."""
        return self._batches(piece for episode in self.open.values() for piece in episode.pieces)

    def _batches(self, pieces: Iterable[Steps]) -> Iterator[Steps]:
        batch: list[Steps] = []
        size = 0
        for piece in pieces:
            batch.append(piece)
            if (size := size + _bytes(piece)) >= _BATCH_BYTES:
                yield self._by_field(batch)
                batch, size = [], 0
        if batch:
            yield self._by_field(batch)

    def _by_field(self, pieces: list[Steps]) -> Steps:
        whole, columns = Steps.concatenate(pieces), self._store.columns
        obs = _apart(whole.obs[0], columns[: self._store.schema.obs_fields])
        return Steps(whole.count, obs, _apart(whole.rest[0], columns[len(obs) :]), whole.runs)

    def _release(self, pieces: list[Steps]) -> None:
        if self._store.chunked and pieces:
            self._store.release(self._by_field(pieces))

    def _extend(self, episode: _Episode, piece: Steps) -> None:
        pieces = episode.pieces
        if pieces and _bytes(pieces[-1]) < _SMALL_PIECE_BYTES:
            pieces[-1] = self._joined([pieces[-1], piece])
        else:
            pieces.append(piece)
            self._pieces += 1

    def _end(self, name: Name, ending: int) -> _Episode:
        episode = self.open.pop(name)
        self._waiting_bytes = self._waiting_bytes - episode.bytes if self.open else 0
        assert episode.pieces[-1].runs is not None
        episode.pieces[-1].runs["ending"] = ending
        return episode

    def _taken(self, episodes: list[_Episode]) -> Iterator[Steps]:
        """Their pieces, joined until they fill a batch: none has two runs of one episode."""
        for episode in episodes:
            left = episode.pieces
            left.reverse()
            while left:
                pieces, size = [], 0
                while left and size < _BATCH_BYTES:
                    pieces.append(left.pop())
                    size += _bytes(pieces[-1]) - pieces[-1].obs[0][-1].nbytes
                self._pieces -= len(pieces)
                self.steps -= sum(piece.count for piece in pieces)
                yield self._joined(pieces)

    def _joined(self, pieces: list[Steps]) -> Steps:
        *earlier, last = pieces
        if not earlier:
            return last
        # Each piece ends with the observation that the next begins with.
        obs = np.concatenate([*(piece.obs[0][:-1] for piece in earlier), last.obs[0]])
        rest = np.concatenate([piece.rest[0] for piece in pieces])
        self._release([Steps(0, [piece.obs[0][-1:]], [rest[:0]]) for piece in earlier])
        run = last.runs
        assert run is not None
        run["start"], run["length"] = run["start"] + last.count - len(rest), len(rest)
        return Steps(len(rest), [obs], [rest], run)

    def _bytes_by_run(self, steps: Steps) -> list[float]:
        assert steps.runs is not None
        store, lengths = self._store, steps.runs["length"]
        sizes = lengths * float(store.ring.bytes_per_slot)
        for number in store.chunked:
            rows = lengths + (number < len(steps.obs))
            references, firsts = (steps.obs + steps.rest)[number], np.cumsum(rows) - rows
            shares = store.pool.bytes_of(references)
            sizes += np.add.reduceat(shares, firsts)
            if number < len(steps.obs):  # a repeated observation goes, unless it shares a chunk
                repeated = (steps.runs["start"] > 0) & store.pool.alone(references[firsts])
                sizes -= shares[firsts] * repeated
        result: list[float] = sizes.tolist()
        return result


def _bytes(piece: Steps) -> int:
    return piece.obs[0].nbytes + piece.rest[0].nbytes


def _each_run(steps: Steps) -> Iterator[Steps]:
    """As copies, so that a waiting piece does not keep its whole request alive."""
    assert steps.runs is not None
    all_obs = _side_by_side(steps.obs, steps.count + len(steps.runs))
    all_rest, first = _side_by_side(steps.rest, steps.count), 0
    for number, length in enumerate(steps.runs["length"].tolist()):
        obs = all_obs[first + number : first + number + length + 1].copy()
        rest = all_rest[first : first + length].copy()
        yield Steps(length, [obs], [rest], steps.runs[number : number + 1].copy())
        first += length


def _side_by_side(columns: list[Array], height: int) -> Rows:
    rows = [each[:, None].view(np.uint8) if each.ndim == 1 else each for each in columns]
    return np.concatenate([np.empty((height, 0), np.uint8), *rows], axis=1)


def _apart(rows: Rows, like: list[Array]) -> list[Array]:
    """The reverse. A column has one axis if it holds references to chunks."""
    edges = itertools.pairwise(itertools.accumulate((each[0].nbytes for each in like), initial=0))
    return [
        rows[:, left:right].view(each.dtype)[:, 0] if each.ndim == 1 else rows[:, left:right]
        for each, (left, right) in zip(like, edges, strict=True)
    ]
