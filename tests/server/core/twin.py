"""The views, done the slow and plain way over a list of episodes.

Every stored value is a function of one number, its id, and id 0 gives zeros. Step n of an episode
acts on the observation `base + n`. So the twin deals in ids alone, and any mix-up shows.
"""

from dataclasses import dataclass

import numpy as np

from replay_client import Episodes, Transitions
from replay_common.arrays import as_objects
from replay_common.pictures import PictureField

TERMINATED, TRUNCATED = 1, 2
EPISODE_IDS = 10_000  # between one base and the next
WIDTHS = SMALL, LARGE = 3, 2048  # bytes in a frame: kept in the ring, or in chunks
EACH_ONCE = [("uniform", SMALL), ("prioritized", SMALL), ("episodic", LARGE)]  # kind and width
_NOISE = np.random.default_rng(0).integers(0, 256, (101, LARGE), np.uint8)
VARIED = 0  # in place of a width: text, bytes, a ragged array and a picture, all as their blobs
EACH_FORM = [("episodic", VARIED), ("prioritized", SMALL)]
CAMERA = PictureField("obs['frame']['camera']", "uint8", (8, 8))
_PICTURES = [CAMERA.to_blob(np.full((8, 8), 50 * n, np.uint8)) for n in range(5)]


def settings(width):
    """What a table needs to hold frames of this width."""
    return {"jpeg": ("obs.frame.camera",), "jpeg_quality": 90} if width == VARIED else {}


def _blobs(make, ids):
    made = [make(n) if n else b"" for n in np.ravel(ids).tolist()]
    return as_objects(made).reshape(np.shape(ids))


def _varied_frame(ids):
    """Values that last for several steps, that come back in other episodes, and that are empty."""
    return {
        "task": _blobs(lambda n: f"tâche {n // EPISODE_IDS % 3}\0".encode(), ids),
        "tokens": _blobs(lambda n: np.full(n % 4 * 40, n, np.int32).tobytes(), ids),
        "camera": _blobs(lambda n: _PICTURES[n // 2 % 5], ids),
    }


def frame(ids, width):
    """Flat in most episodes, and noise that will not compress in every third."""
    ids = np.asarray(ids, np.int64)
    if width == VARIED:
        return _varied_frame(ids)
    noisy = (ids // EPISODE_IDS % 3 == 2)[..., None]
    return np.where(noisy, _NOISE[ids % 101, :width], (ids % 251).astype(np.uint8)[..., None])


def observation(ids, width):
    return {"id": np.asarray(ids, np.int64), "frame": frame(ids, width)}


def action(ids):
    return np.asarray(ids, np.int32)


def reward(ids):
    """Small whole numbers, so that sums under a gamma such as 0.75 are exact."""
    ids = np.asarray(ids)
    pair = np.stack([ids % 5, -(ids % 3)], axis=-1)
    return {"red": (ids % 7).astype(np.float32), "blue": pair.astype(np.float32)}


def extras(ids, width):
    if width == VARIED:
        return _blobs(lambda n: bytes(n % 7), ids)
    return frame(np.asarray(ids) * 2, width)


@dataclass(eq=False)
class Episode:
    base: int
    first: int = 0  # the number of the oldest step held
    length: int = 0  # steps so far, held or not
    ending: int = 0
    lost_last_obs: bool = False

    def step_id(self, number):
        return self.base + number if 0 <= number < self.length else 0

    def obs_id(self, number):
        return self.base + number if 0 <= number <= self.length - self.lost_last_obs else 0

    def stack(self, number, depth):
        inside = 0 <= number <= self.length
        ids = [self.obs_id(max(number - back, 0)) * inside for back in reversed(range(depth))]
        return ids if depth > 1 else ids[0]

    def ending_at(self, number):
        return self.ending if number == self.length - 1 else 0


def can_draw(view, episode, number):
    if isinstance(view, Episodes):
        return number == 0 and episode.first == 0 and episode.ending != 0
    if isinstance(view, Transitions):
        window = range(number, number + view.n_step)
    else:
        window = range(number - view.past, number + view.length)
        if number % view.period or not (view.pad or all(map(episode.step_id, window))):
            return False
    needed = range(window.start - view.frame_stack + 1, window.stop)
    evicted = any(0 <= each < episode.first for each in needed)
    to_come = not episode.ending and any(each >= episode.length for each in needed)
    return not evicted and not to_come


def expected_data(view, draws, width):
    """What `batch.data` must be for these (episode, step number) pairs."""
    if isinstance(view, Transitions):
        return _transitions(view, draws, width)
    if not isinstance(view, Episodes):
        windows = [(each, range(n - view.past, n + view.length)) for each, n in draws]
        return _windows(windows, width, view.frame_stack, view.extras)
    lengths = np.array([each.length for each, _ in draws])
    if not view.packed:
        windows = [(each, range(lengths.max())) for each, _ in draws]
        return _windows(windows, width, 1, "all") | {"length": lengths}
    steps = [(each, n) for each, _ in draws for n in range(each.length)]
    data = _transitions(Transitions(), steps, width)
    del data["discount"]
    return data | {"length": lengths}


def _transitions(view, draws, width):
    ids = [each.step_id(n) for each, n in draws]
    taken = [min(view.n_step, each.length - n) for each, n in draws]
    stops = [(each, n + m) for (each, n), m in zip(draws, taken, strict=True)]
    flags = _flags([each.ending_at(stop - 1) for each, stop in stops])
    paid = [reward([each.step_id(n + k) for each, n in draws]) for k in range(view.n_step)]
    discount = np.where(flags["terminated"], 0, view.gamma ** np.array(taken))
    return {
        "obs": observation([each.stack(n, view.frame_stack) for each, n in draws], width),
        "action": action(ids),
        "reward": {
            agent: sum(view.gamma**k * step[agent] for k, step in enumerate(paid))
            for agent in paid[0]
        },
        "next_obs": observation([each.stack(n, view.frame_stack) for each, n in stops], width),
        "discount": discount.astype(np.float32),
        "extras": extras(ids, width),
        **flags,
    }


def _windows(windows, width, depth, which_extras):
    ids = [[each.step_id(n) for n in window] for each, window in windows]
    seen = [[each.stack(n, depth) for n in [*window, window.stop]] for each, window in windows]
    first_real = [next(filter(None, row)) for row in ids]
    return {
        "obs": observation(seen, width),
        "action": action(ids),
        "reward": reward(ids),
        "mask": np.array(ids) != 0,
        "extras": extras(first_real if which_extras == "first" else ids, width),
        **_flags([[each.ending_at(n) for n in window] for each, window in windows]),
    }


def _flags(endings):
    endings = np.array(endings)
    return {"terminated": endings & TERMINATED != 0, "truncated": endings & TRUNCATED != 0}
