"""Episodes with every type of field, and a slow, plain account of what views make of them.

Every value follows from an id: observation t of episode e has 100 e + t, and so has the step that
acts on it. The id 0 gives padding.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from replay_client import Ragged, Transitions
from replay_client.reading import read_pages
from replay_common.chunks import MIN_ROW_BYTES
from replay_common.steps import TERMINATED, TRUNCATED
from tests.support import map_leaves

ID = "obs.achieved_goal.id"
_HOLDERS = ["obs.achieved_goal", "obs.desired_goal", "action", "extras.state.0"]
SETTINGS = {
    "ragged": [f"{path}.tokens" for path in _HOLDERS],
    "jpeg": [f"{path}.cam" for path in _HOLDERS],
    "jpeg_quality": 100,  # at which a flat grey comes back exactly
}


def every_type(ids):
    ids = np.asarray(ids, np.int64)
    shades, lengths = (ids % 251).astype(np.uint8), ids % 3
    return {
        "id": ids,
        "text": np.frompyfunc(lambda n: f"é{n}\0" if n else "", 1, 1)(ids),
        "bytes": np.frompyfunc(lambda n: b"%d\0" % n if n else b"", 1, 1)(ids),
        "tokens": Ragged.from_lengths(np.repeat(ids, lengths.ravel()), lengths),
        "cam": shades[..., None, None] * np.ones((8, 8), np.uint8),
        "images.top": shades[..., None] * np.ones(MIN_ROW_BYTES, np.uint8),  # it is compressed
        "pair": (shades.astype(ml_dtypes.bfloat16), (ids % 2 == 1,)),
    }


def observation(ids, desired=None):
    """No episode achieves the goal that it was given."""
    ids = np.asarray(ids)
    desired = (ids // 100 * 100 + 99) * (ids > 0) if desired is None else desired
    return {"achieved_goal": every_type(ids), "desired_goal": every_type(desired)}


def extras(ids):
    return {"state": (every_type(ids), np.asarray(ids, np.float32))}


def reward(ids):
    return np.asarray(ids, np.float32) / 2


def priority(id_):
    return id_ % 5 + 1


def ids_of(obs):
    return obs["achieved_goal"]["id"]


def write(actor, table, first_episode, change=lambda nest: nest):
    """Three writers take turns, so episodes interleave. Each leaves its last episode open."""
    lengths = [[19, 1, 7, 2, 2], [4, 24, 3], [11, 3, 2, 6, 9]]
    numbers = iter(range(first_episode, first_episode + 99))
    writers = [actor.writer(table) for _ in lengths]
    players = [_play(*each, numbers, change) for each in zip(writers, lengths, strict=True)]
    for turn, _ in enumerate(zip(*players, strict=True)):
        if turn % 3 == 0:
            actor.flush()
    actor.flush()
    return writers  # Dropping one would truncate its episode.


def _play(writer, lengths, numbers, change):
    for place, length in enumerate(lengths, 1):
        ids = 100 * next(numbers) + np.arange(length + 1)
        parts = change({"obs": observation(ids), "action": every_type(ids), "extras": extras(ids)})
        rows = [map_leaves(lambda leaf, t=t: leaf[t], parts) for t in range(length + 1)]
        writer.reset(rows[0]["obs"])
        for t, (row, id_) in enumerate(zip(rows, ids[:-1].tolist(), strict=False)):
            ends = t == length - 1 and place < len(lengths)
            flags = ends and length % 2 == 1, ends and length % 2 == 0
            options = {"extras": row["extras"], "priority": priority(id_)}
            writer.step(row["action"], rows[t + 1]["obs"], id_ / 2, *flags, **options)
            yield


class Episode(NamedTuple):
    shard: int
    first: int  # the id of the oldest step that is held
    last: int  # the id of the newest observation
    ending: int  # 0 while it is open

    @property
    def has_start(self):
        return self.first % 100 == 0


class Twin:
    """What a table holds, as its pages tell, which no view has a part in."""

    def __init__(self, learner, table):
        info = learner.info(table)
        self.name, self.kind, self.shards = table, info.kind, len(info.shards)
        self.episodes, self.newer = {}, {}  # by a step's id: its episode; the steps after it
        for shard in info.shards:
            for page in read_pages(learner, table, shard.index):
                self._read(shard.index, page)
        batch = learner.sample(table, 5000, view=Transitions(), fields=[ID])
        self.keys = dict(zip(ids_of(batch.data["obs"]).tolist(), batch.keys.tolist(), strict=True))
        assert self.keys.keys() == self.episodes.keys()
        self.ids = {key: id_ for id_, key in self.keys.items()}

    def _read(self, shard, page):
        number = [field.path for field in page.schema.fields].index("obs['achieved_goal']['id']")
        runs, positions = page.steps.runs, iter(page.positions().tolist())
        pieces = np.split(page.columns()[number], np.cumsum(runs["length"] + 1)[:-1])
        for ending, ids in zip(
            runs["ending"].tolist(), map(np.ndarray.tolist, pieces), strict=True
        ):
            for id_ in ids[:-1]:
                self.episodes[id_] = Episode(shard, ids[0], ids[-1], ending)
                self.newer[id_] = page.end - 1 - next(positions)

    def episode(self, id_):
        """Of a step or an observation."""
        return self.episodes.get(id_) or self.episodes[id_ - 1]

    def is_among(self, id_, newest):
        shard = self.episodes[id_].shard
        return newest is None or self.newer[id_] < len(range(shard, newest, self.shards))

    def chances(self, back=0, ahead=1, finished=False, newest=None):
        """Of the steps that have `back` steps before them and `ahead` from them on, or the ends."""
        masses = {
            id_: priority(id_) if self.kind == "prioritized" else 1
            for id_, episode in self.episodes.items()
            if (episode.has_start or id_ - back >= episode.first)
            and (episode.ending or (id_ + ahead <= episode.last and not finished))
            and self.is_among(id_, newest)
        }
        return {id_: mass / sum(masses.values()) for id_, mass in masses.items()}

    def starts(self, shard, ahead, newest):
        """The episodes that a stream may go on with, by their first ids."""
        starts = self.chances(ahead=ahead, newest=newest)
        fit = {id_ for id_ in starts if id_ % 100 == 0 and self.episodes[id_].shard == shard}
        return self.starts(shard, ahead, None) if newest and not fit else fit

    def flags(self, id_):
        """On reaching this observation."""
        episode = self.episode(id_)
        ending = episode.ending if id_ == episode.last else 0
        return {"terminated": bool(ending & TERMINATED), "truncated": bool(ending & TRUNCATED)}

    def nearest(self, id_, offset, is_obs):
        """The id at this distance, or the nearest that the episode has."""
        return min(max(id_ + offset, id_ // 100 * 100), self.episodes[id_].last - (not is_obs))
